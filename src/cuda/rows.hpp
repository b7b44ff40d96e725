#pragma once

#include <vector>

#include "cuda/plan/rows.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

/// One configuration serves four kernels, so it does not name its file itself.
KernelSpec spec_of(const RowsConfig& config);

/// All that contiguous tensors need, the main kernel first. The specs borrow from `plan`.
std::vector<KernelSpec> kernels_of(const RowsPlan& plan);

}  // namespace rapt::cuda
