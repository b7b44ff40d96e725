// What rapt/system.py is built on.
#include "system.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include <rapt/system.hpp>

#include "module.hpp"

namespace rapt::python {

std::vector<Device>& warm_targets() {
  static auto& targets = *new std::vector<Device>;  // A daemon thread may outlive the statics.
  return targets;
}

void bind_system(nanobind::module_& module) {
  module.def("describe_system", [] {
    const std::string text = describe_system();
    return nanobind::bytes(text.data(), text.size());
  });
  module.def("gpu_names", &gpu_names);
  module.def("kernel_counts", [] {
    const KernelCounts counts = kernel_counts();
    return std::pair(counts.compiled, counts.loaded);
  });
  module.def("start_warming",
             [](const std::string& gpu) { warm_targets().push_back(named_gpu(gpu)); });
  module.def("stop_warming", [](const std::string& gpu) {
    std::vector<Device>& targets = warm_targets();
    const auto found = std::ranges::find(targets, named_gpu(gpu));
    if (found != targets.end()) targets.erase(found);
  });
}

}  // namespace rapt::python
