// A record of what a call launches.
#pragma once

#include <vector>

#include "cuda/launch/access.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

/// A `KernelSpec` that owns its configuration.
class OwnedSpec {
 public:
  explicit OwnedSpec(const KernelSpec& spec)
      : spec_(spec), config_(spec.config.begin(), spec.config.end()) {}

  [[nodiscard]] KernelSpec spec() const {
    KernelSpec spec = spec_;
    spec.config = config_;
    return spec;
  }

 private:
  KernelSpec spec_;
  std::vector<std::byte> config_;
};

/// Records the launches that this thread makes while it lives, in dry runs and real calls alike.
class Trace {
 public:
  struct Launch {
    OwnedSpec kernel;
    i64 blocks;
    bool concurrent;
    std::vector<Access::Use> uses;  ///< A buffer of the workspace is named by its start.
  };

  Trace() : outer_(current_) { current_ = this; }
  ~Trace() { current_ = outer_; }
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  /// The innermost of this thread, or null.
  static Trace* current() { return current_; }

  std::vector<Launch> launches;

 private:
  static inline thread_local Trace* current_ = nullptr;
  Trace* outer_;
};

}  // namespace rapt::cuda
