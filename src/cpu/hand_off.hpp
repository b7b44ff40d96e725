// An ordered hand-off, which lets several threads add to the dK and dV of one key head.
//
// Each block of queries visits its key tiles from the last to the first, and acquires a tile only
// after the blocks before it have released it, much as FlashAttention-3's deterministic mode orders
// its adds to dQ with semaphores. The sums then have the order that one thread would give them,
// with no copies and no GEMM done twice. Going down makes waits rare under a causal mask or a
// window, where a block starts on keys that no earlier block sees.
//
// Blocks must be started in order, so that the earliest unfinished one is always running.
#pragma once

#include <atomic>

#include "rules/basics.hpp"

namespace rapt::cpu {

class alignas(64) HandOff {
 public:
  /// `before` belongs to the previous block, and is null for the first.
  HandOff(const HandOff* before, Range key_tiles) : before_(before), key_tiles_(key_tiles) {}

  /// Returns once every earlier block has released this key tile.
  void acquire(int key_tile) const;
  /// Releases this key tile and all above it.
  void release(int key_tile);

 private:
  const HandOff* before_;
  Range key_tiles_;
  std::atomic<int> lowest_released_ = key_tiles_.end;
};

}  // namespace rapt::cpu
