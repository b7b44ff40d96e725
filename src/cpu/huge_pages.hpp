// Large blocks often come straight from the system, and on short sequences the faults of their
// first use take longer than attention does. Huge pages make that about four times cheaper.
#pragma once

#include <bit>
#include <cstdint>

#include <rapt/tensor.hpp>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace rapt::cpu {

/// For memory that Rapt has just allocated. It is only a hint, which the system may ignore.
inline void prefer_huge_pages([[maybe_unused]] Buffer memory) {
#ifdef __linux__
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto start = std::bit_cast<std::uintptr_t>(memory.data);
  const std::uintptr_t begin = (start + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t end = (start + memory.bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(std::bit_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace rapt::cpu
