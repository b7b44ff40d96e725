// A static scheduler for work tiles of equal cost. It has no atomic counter, so each CTA's work
// tiles, and the order of its sums, are the same on every run. Host and device both include this
// file.
//
// A persistent grid that just fills the GPU would be fastest. But if other work, such as a
// collective, holds some SMs, the CTAs that find no room run after the rest and double the time. So
// only the first, large CTAs take a full load. The remaining work goes to many small CTAs, which
// the hardware spreads over whichever SMs are free.
#pragma once

#include "rules/basics.hpp"

namespace rapt::cuda {

struct StaticSchedule {
  static constexpr u32 kFullLoad = 1024;

  u32 large = 0;  ///< CTAs with a full load. They take the first `large_work_tiles` round-robin.
  u32 small = 0;  ///< The CTAs after those, which take the other work tiles round-robin.
  u32 small_load = 0;
  i64 large_work_tiles = 0;
  i64 work_tiles = 0;

  /// Every CTA has a full load.
  static constexpr StaticSchedule even(i64 work_tiles, i64 blocks) {
    return {.large = static_cast<u32>(min(work_tiles, blocks)),
            .large_work_tiles = work_tiles,
            .work_tiles = work_tiles};
  }

  [[nodiscard]] constexpr u32 blocks() const { return large + small; }

  // A CTA takes the work tiles from `first` up to `end`, `stride` apart.
  [[nodiscard]] constexpr i64 first(u32 block) const {
    return block < large ? block : large_work_tiles + (block - large);
  }
  [[nodiscard]] constexpr u32 stride(u32 block) const { return block < large ? large : small; }
  [[nodiscard]] constexpr i64 end(u32 block) const {
    return block < large ? large_work_tiles : work_tiles;
  }

  /// The load of all earlier CTAs, for a kernel that divides unequal work tiles itself.
  [[nodiscard]] constexpr u32 load_before(u32 block) const {
    return block < large ? block * kFullLoad : large * kFullLoad + (block - large) * small_load;
  }
};

}  // namespace rapt::cuda
