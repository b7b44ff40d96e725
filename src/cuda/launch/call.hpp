// One call in progress: its workspace and its launches.
#pragma once

#include <optional>

#include <rapt/tensor.hpp>

#include "cuda/launch/overlap.hpp"
#include "cuda/launch/trace.hpp"
#include "cuda/launch/workspace.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

/// The code that runs a pass also measures it. A dry run takes the same buffers and traces the same
/// launches, but touches no GPU, so what is reported and what is used cannot drift apart.
class Call {
 public:
  /// A dry run.
  Call();
  /// Throws if an earlier call on the device has met bad lengths or pages.
  Call(int device, const Context& context);

  [[nodiscard]] bool is_dry_run() const { return !queue_; }
  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_.bytes(); }
  /// The word that kernels set for bad lengths or pages.
  [[nodiscard]] int* status() const { return status_; }

  template <class T>
  T* take(i64 count) {
    return workspace_.take<T>(count);
  }
  [[nodiscard]] Workspace::Mark mark() const { return workspace_.mark(); }
  void give_back(Workspace::Mark mark);

  /// A kernel that calls `wait_for_previous_kernel`, and so is launched early.
  template <class Config, class Params>
  void launch(const Config& config, Params&& params, i64 blocks) {
    launch(config, params, {.blocks = static_cast<unsigned>(blocks), .early = true});
  }

  template <class Config, class Params>
  void launch(const Config& config, Params& params, const LaunchOptions& options) {
    if (options.blocks == 0) return;
    bool concurrent = false;
    if constexpr (requires { Config::kCanOverlap; }) {
      params.concurrent = concurrent = overlap_.allows(access_of(params), workspace_);
    }
    const KernelSpec spec = spec_of(config);
    note(spec, options.blocks, access_of(params), concurrent);
    if (queue_) queue_->launch(load_kernel(device_, spec), params, options);
  }

  void clear(void* data, std::size_t bytes);

 private:
  static Access access_of(const auto& params) {
    Access access;
    params.declare(access);
    return access;
  }

  void note(const KernelSpec& spec, i64 blocks, const Access& access, bool concurrent);

  int device_ = 0;
  std::optional<Queue> queue_;
  int* status_ = nullptr;
  Workspace workspace_;
  Overlap overlap_;
};

}  // namespace rapt::cuda
