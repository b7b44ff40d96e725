// Lets the blocks of one backward pass over a key head run on several threads at once.
//
// Each block walks its key tiles from the last to the first, and takes a tile only when the blocks
// before it have left that tile. Sums over the queries are then added in the order that one thread
// would use, with no copies and no products done twice. Walking down makes waits rare under a
// causal mask or a window: a block starts on keys that no earlier block sees.
//
// Blocks must be started in order, so that the earliest unfinished one is always running.
#pragma once

#include <atomic>

#include "rules/basics.hpp"

namespace rapt::cpu {

class alignas(64) Baton {
 public:
  /// `before` is the previous block's baton, or null for the first block.
  void start(const Baton* before, Range key_tiles);

  /// Returns once every earlier block has left this key tile.
  void take(int key_tile) const;
  /// Leaves this key tile and all above it.
  void pass(int key_tile);

 private:
  const Baton* before_ = nullptr;
  Range key_tiles_;
  std::atomic<int> lowest_passed_;
};

}  // namespace rapt::cpu
