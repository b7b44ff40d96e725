// Shares equal work items among blocks with no counter, so that each block's items, and the order
// of its sums, are the same on every run. Host and device both include this file.
//
// One block for each place on the GPU would be fastest. But if other work, such as a collective,
// holds some multiprocessors, the blocks that find no place run after the rest and double the time.
// So only the first blocks take a whole share. The other shares are cut into small ones, which the
// hardware's block scheduler spreads over whatever places are free.
#pragma once

#include "rules/basics.hpp"

namespace rapt::cuda {

struct StaticSchedule {
  static constexpr u32 kWholeShare = 1024;

  u32 large = 0;  ///< Blocks with a whole share. They take the items before `split` in turn.
  u32 small = 0;  ///< The blocks after those, which take the other items in turn.
  u32 small_share = 0;
  i64 split = 0;
  i64 items = 0;

  /// Every block has a whole share.
  static constexpr StaticSchedule even(i64 items, i64 blocks) {
    return {.large = static_cast<u32>(min(items, blocks)), .split = items, .items = items};
  }

  [[nodiscard]] constexpr u32 blocks() const { return large + small; }

  // A block takes the items from `first` up to `end`, `stride` apart.
  [[nodiscard]] constexpr i64 first(u32 block) const {
    return block < large ? block : split + (block - large);
  }
  [[nodiscard]] constexpr u32 stride(u32 block) const { return block < large ? large : small; }
  [[nodiscard]] constexpr i64 end(u32 block) const { return block < large ? split : items; }

  /// For a kernel that cuts unequal items into runs itself: the shares of all earlier blocks.
  [[nodiscard]] constexpr u32 shares_before(u32 block) const {
    return block < large ? block * kWholeShare
                         : large * kWholeShare + (block - large) * small_share;
  }
};

}  // namespace rapt::cuda
