// The memory that a call takes from the heap for its threads to work in.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>

#include <rapt/tensor.hpp>

#include "cpu/isa.hpp"
#include "rules/basics.hpp"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace rapt::cpu {

/// A hint for memory that Rapt has just allocated. On short sequences the page faults of its first
/// use take longer than attention does, and huge pages make them about four times cheaper.
inline void prefer_huge_pages([[maybe_unused]] Buffer memory) {
#ifdef __linux__
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto start = std::bit_cast<std::uintptr_t>(memory.data);
  const std::uintptr_t begin = (start + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t end = (start + memory.bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(std::bit_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

/// Uninitialised floats in `slices` equal parts, each starting on a cache line.
class Scratch {
 public:
  Scratch(i64 slices, i64 floats_each) : pitch_(round_up(floats_each, kLine)) {
    const auto floats = static_cast<std::size_t>(slices * pitch_);
    if (floats == 0) return;
    // Aligned by hand: glibc's aligned allocation cannot reuse a freed block of the same size.
    std::size_t bytes = (floats + kLine) * sizeof(float);
    memory_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
    void* start = memory_.get();
    prefer_huge_pages({start, bytes});
    data_ = static_cast<float*>(
        std::align(kLine * sizeof(float), floats * sizeof(float), start, bytes));
  }

  float* operator[](i64 slice) const { return data_ + slice * pitch_; }

 private:
  i64 pitch_;
  std::unique_ptr<std::byte[]> memory_;
  float* data_ = nullptr;
};

}  // namespace rapt::cpu
