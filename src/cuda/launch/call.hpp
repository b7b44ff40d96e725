// One call in progress: its workspace and its launches.
#pragma once

#include <optional>

#include <rapt/tensor.hpp>

#include "core/backend.hpp"
#include "cuda/launch/overlap.hpp"
#include "cuda/launch/trace.hpp"

namespace rapt::cuda {

/// The code that runs a pass also measures it. A dry run takes the same buffers and traces the same
/// launches, but touches no GPU, so what is reported and what is used cannot drift apart.
class Call {
 public:
  /// A dry run. Its workspace is at an address that no tensor can have.
  Call() : workspace_(std::bit_cast<void*>(u64{1} << 62)) {}

  /// Throws if an earlier call on the device has met bad lengths or pages.
  Call(int device, const Context& context)
      : device_(device),
        queue_(std::in_place, device, context.stream),
        status_(status_word(device)),
        workspace_(context.workspace.data) {
    throw_if_set(status_, device);
    if (context.status != nullptr) status_ = context.status;
  }

  [[nodiscard]] bool is_dry_run() const { return !queue_; }
  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_.bytes(); }
  /// The word that kernels set for bad lengths or pages.
  [[nodiscard]] int* status() const { return status_; }

  template <class T>
  T* take(i64 count) {
    return workspace_.take<T>(count);
  }
  [[nodiscard]] Workspace::Mark mark() const { return workspace_.mark(); }
  void give_back(Workspace::Mark mark) {
    workspace_.give_back(mark);
    overlap_.close();
  }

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
      params.concurrent = concurrent = overlap_.allows(Access(params, workspace_));
    }
    const Access access(params, workspace_);
    const KernelSpec spec = spec_of(config);
    overlap_.add(access, concurrent);
    Trace::record(spec, concurrent, access.uses());
    if (queue_) queue_->launch(load_kernel(device_, spec), &params, options);
  }

  void clear(void* data, std::size_t bytes) {
    if (bytes == 0) return;
    overlap_.close();
    if (queue_) queue_->clear(data, bytes);
  }

 private:
  int device_ = 0;
  std::optional<Queue> queue_;
  int* status_ = nullptr;
  Workspace workspace_;
  Overlap overlap_;
};

}  // namespace rapt::cuda
