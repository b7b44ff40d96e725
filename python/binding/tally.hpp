// Counts calls for `rapt.report`, and shows them to PyTorch's profiler.
#pragma once

#include <string_view>

#include "exchange.hpp"

namespace rapt::python {

void bind_tally(nb::module_& module);

/// Lasts as long as one call, which it counts unless that throws. It needs the GIL at both ends.
class Tally {
 public:
  /// Both names must outlive it.
  Tally(std::string_view operation, std::string_view family);
  /// For an operation with one family of kernels on each device.
  Tally(std::string_view operation, const Call& call)
      : Tally(operation, call.device().kind == Device::Kind::cpu ? "cpu" : "cuda") {}
  Tally(const Tally&) = delete;
  Tally& operator=(const Tally&) = delete;
  ~Tally();

 private:
  std::string_view operation_;
  std::string_view family_;
  int exceptions_;    ///< Those in flight when it began.
  nb::object range_;  ///< The profiler's event. Null if none is running.
};

}  // namespace rapt::python
