// A record of what a call launches.
#pragma once

#include <vector>

#include "cuda/launch/access.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

/// Records the launches that this thread makes while it lives, in dry runs and real calls alike.
class Trace {
 public:
  struct Launch {
    OwnedSpec kernel;
    bool concurrent;
    std::vector<Access::Use> uses;
  };

  Trace() : outer_(current_) { current_ = this; }
  ~Trace() { current_ = outer_; }
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  /// Adds a launch to this thread's innermost trace, if it has one.
  static void record(const KernelSpec& spec, bool concurrent, std::span<const Access::Use> uses) {
    if (current_ == nullptr) return;
    current_->launches.push_back({OwnedSpec(spec), concurrent, {uses.begin(), uses.end()}});
  }

  std::vector<Launch> launches;

 private:
  static inline thread_local Trace* current_ = nullptr;
  Trace* outer_;
};

}  // namespace rapt::cuda
