#pragma once

#include <vector>

#include <rapt/tensor.hpp>

namespace rapt::python {

/// The named GPUs for which every call is planned as well, inside `rapt.system.warm`. The GIL
/// guards it.
std::vector<Device>& warm_targets();

}  // namespace rapt::python
