// Compiling for GPUs that are not here.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include <rapt/tensor.hpp>

namespace rapt::python {

/// The named GPUs for which every call is compiled as well, inside `rapt.system.warm`. The GIL
/// guards it.
std::vector<Device>& warm_targets();

/// Calls `compile(gpu)` for each of them, without the GIL.
template <class Compile>
void warm(const Compile& compile) {
  if (warm_targets().empty()) return;
  const std::vector<Device> targets = warm_targets();
  const nanobind::gil_scoped_release unlocked;
  for (const Device gpu : targets) compile(gpu);
}

template <class Options>
Options on_device(Options options, Device device) {
  options.device = device;
  return options;
}

}  // namespace rapt::python
