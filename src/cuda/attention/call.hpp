// One call in progress: its workspace, its staged copies and its launches.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>

#include "core/problem.hpp"
#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/tiles/tile_shape.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

/// Whether every row is contiguous and starts on 16 bytes.
bool has_aligned_rows(const Strided& tensor);

/// Whether the tensor's address and strides let the kernels use it in place.
bool has_usable_layout(const Strided& tensor, const Shape& shape);

/// The code that runs a pass also measures it: a call without a context only counts the workspace
/// that is taken, so the size reported and the size used cannot drift apart.
class Call {
 public:
  /// A rehearsal.
  Call() = default;
  Call(int device, const Context& context);

  [[nodiscard]] bool rehearsal() const { return !queue_; }
  [[nodiscard]] std::size_t workspace_bytes() const {
    return most_used_ == 0 ? 0 : most_used_ + kAlignment;
  }
  [[nodiscard]] int* status() const { return status_; }

  template <class T>
  T* take(i64 count) {
    const std::size_t start = used_;
    used_ += round_up(static_cast<std::size_t>(count) * sizeof(T), kAlignment);
    most_used_ = std::max(most_used_, used_);
    return rehearsal() ? nullptr : reinterpret_cast<T*>(workspace_ + start);
  }

  /// What is taken after a mark can be given back, for the launches after that to reuse.
  enum class Mark : std::size_t {};
  [[nodiscard]] Mark mark() const { return Mark{used_}; }
  void give_back(Mark mark) { used_ = static_cast<std::size_t>(mark); }

  /// The tensor itself if the kernels can use it in place, else an aligned, padded copy of it.
  Strided input(const Strided& tensor, const Shape& shape);
  /// Likewise, but the copy is made the other way, by `finish`.
  Strided output(const Strided& tensor, const Shape& shape);
  void finish();

  template <class Config, class Params>
  void launch(const Config& config, const Params& params, i64 blocks) const {
    if (!queue_) return;
    queue_->launch(load_kernel(device_, spec_of(config)), params,
                   {.blocks = static_cast<unsigned>(blocks), .early = true});
  }

  void clear(void* data, std::size_t bytes) const;

  /// Encodes the map of a source whose layout came from `input`.
  void map(Source& source, int columns, const TileShape& tile) const;

 private:
  static constexpr std::size_t kAlignment = 128;
  static constexpr int kMostOutputs = 3;

  std::optional<CopyParams> stage(const Strided& tensor, const Shape& shape);
  void copy(const CopyParams& params) const;

  int device_ = 0;
  std::optional<Queue> queue_;
  int* status_ = nullptr;
  std::byte* workspace_ = nullptr;
  std::size_t used_ = 0;
  std::size_t most_used_ = 0;
  std::array<std::optional<CopyParams>, kMostOutputs> outputs_;
  int output_count_ = 0;
};

}  // namespace rapt::cuda
