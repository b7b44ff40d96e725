#pragma once

#include "cuda/kernels/rows/config.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

/// One configuration serves four kernels, so it does not name its file itself.
KernelSpec spec_of(const RowsConfig& config);

}  // namespace rapt::cuda
