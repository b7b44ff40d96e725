// What the parts of the extension module share.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "exchange.hpp"

namespace rapt::python {

void bind_route(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_block_mask(nb::module_& module);
void bind_shapes(nb::module_& module);
void bind_cache(nb::module_& module);
void bind_merge(nb::module_& module);
void bind_rows(nb::module_& module);
void bind_rotary(nb::module_& module);
void bind_cross_entropy(nb::module_& module);

/// False for None.
bool requires_grad(nb::handle tensor);

/// Whether autograd must record a call on these tensors, some of which may be None. Unset if the
/// dispatcher must see it, or if one is anything but an ordinary tensor.
std::optional<bool> direct_route(std::span<const TensorArgument> tensors);

/// The named GPUs for which every call is compiled as well, inside `rapt.system.warm`. The GIL
/// guards it. It is never destroyed, since a daemon thread may outlive the statics.
inline std::vector<Device>& warm_targets() {
  static auto& targets = *new std::vector<Device>;
  return targets;
}

/// Calls `compile(gpu)` for each of them, without the GIL.
void warm(const auto& compile) {
  for (const Device gpu : std::vector(warm_targets())) {
    const nb::gil_scoped_release unlocked;
    compile(gpu);
  }
}

auto on_device(auto options, Device device) {
  options.device = device;
  return options;
}

/// A first call compiles kernels, which other Python threads need not wait for.
template <class Plan, class Inputs, class Options>
Plan make_plan(const Inputs& inputs, const Options& options) {
  warm([&](Device gpu) { const Plan fills_the_kernel_cache{inputs, on_device(options, gpu)}; });
  const nb::gil_scoped_release unlocked;
  return {inputs, options};
}

}  // namespace rapt::python
