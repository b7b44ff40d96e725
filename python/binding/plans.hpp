// Making plans for Python. The caller holds the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "system.hpp"

namespace rapt::python {

/// A first call compiles kernels, which other Python threads need not wait for.
template <class Plan, class Inputs, class Options>
Plan make_plan(const Inputs& inputs, const Options& options) {
  warm([&](Device gpu) { const Plan fills_the_kernel_cache{inputs, on_device(options, gpu)}; });
  const nanobind::gil_scoped_release unlocked;
  return {inputs, options};
}

}  // namespace rapt::python
