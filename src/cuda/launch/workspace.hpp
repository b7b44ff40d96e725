// Hands out the buffers of one call from the caller's workspace.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <iterator>

#include "rules/basics.hpp"

namespace rapt::cuda {

class Workspace {
 public:
  explicit Workspace(void* memory)
      : begin_(round_up(std::bit_cast<std::uintptr_t>(memory), kAlignment)), end_(begin_) {}

  /// What the caller has to provide, for all that was taken so far.
  [[nodiscard]] std::size_t bytes() const { return most_used_ == 0 ? 0 : most_used_ + kAlignment; }

  /// Null for no elements.
  template <class T>
  T* take(i64 count) {
    if (count == 0) return nullptr;
    const std::uintptr_t start = starts_.at(buffers_++) = end_;
    end_ += round_up(static_cast<std::size_t>(count) * sizeof(T), kAlignment);
    most_used_ = std::max<std::size_t>(most_used_, end_ - begin_);
    return std::bit_cast<T*>(start);
  }

  /// What is taken after a mark can be given back, for later launches to reuse.
  enum class Mark : std::size_t {};
  [[nodiscard]] Mark mark() const { return Mark{buffers_}; }
  void give_back(Mark mark) {
    const auto kept = static_cast<std::size_t>(mark);
    if (kept < buffers_) end_ = starts_.at(kept);
    buffers_ = kept;
  }

  /// The start of the buffer that holds `address`, or `address` itself if it is not in one.
  [[nodiscard]] const void* buffer_of(const void* address) const {
    const auto at = std::bit_cast<std::uintptr_t>(address);
    if (at < begin_ || at >= end_) return address;
    return std::bit_cast<const void*>(
        *std::prev(std::upper_bound(starts_.begin(), starts_.begin() + buffers_, at)));
  }

 private:
  static constexpr std::size_t kAlignment = 128;

  std::uintptr_t begin_;
  std::uintptr_t end_;
  std::size_t most_used_ = 0;
  std::array<std::uintptr_t, 64> starts_;
  std::size_t buffers_ = 0;
};

}  // namespace rapt::cuda
