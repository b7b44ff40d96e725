// What split-KV costs the Hopper forward kernel, and how the device splits a varlen batch.
// Host and device both include this file.
#pragma once

#include "rules/basics.hpp"

namespace rapt::cuda {

/// Measured on an H100. Their unit is the time in which a CTA gets through one key.
struct SplitCosts {
  static constexpr int kTile = 200;         ///< A work tile's prologue and epilogue.
  static constexpr int kSplit = 220;        ///< Storing a split's result and reading it again.
  static constexpr int kCombine = 350;      ///< Launching the combine kernel.
  static constexpr int kCombineSplit = 20;  ///< And its time for each split of a row.

  static constexpr int kMostSplits = 32;
  static constexpr int kMostSplitsPerBlock = 3;  ///< Bounds the workspace.
};

/// The work tiles of a varlen batch, as far as they decide its splits. Every split is about equally
/// long, so only sequences with many keys are split at all.
struct VarlenLoad {
  static constexpr int kFewestKeys = 512;  ///< In a split of the longest work tile.

  float total = 0;  ///< The keys of all work tiles.
  int longest = 0;

  /// An upper bound on the results of splits. Rounding in `splits_of` adds up to a third.
  static constexpr int most_results(int blocks) {
    return SplitCosts::kMostSplitsPerBlock * blocks * 4 / 3;
  }

  [[nodiscard]] constexpr int split_keys(int splits) const { return ceil_div(longest, splits); }

  /// Of a work tile with `keys`, if the longest has `splits`.
  [[nodiscard]] constexpr int splits_of(int keys, int splits) const {
    return splits == 1 ? 1 : max((keys + split_keys(splits) / 2) / split_keys(splits), 1);
  }

  /// The time that `blocks` CTAs take if the longest work tile has `splits`, or infinity if it may
  /// not. The estimate errs against splitting.
  [[nodiscard]] constexpr float time(int splits, int blocks) const {
    const int keys = max(split_keys(splits), 1);
    const float waves = total / static_cast<float>(keys) / static_cast<float>(blocks);
    if (splits == 1) return 0.9F * max(waves, 1.0F) * static_cast<float>(keys + SplitCosts::kTile);
    if (keys < kFewestKeys || waves > SplitCosts::kMostSplitsPerBlock) return kInfinity;
    const int full_waves = static_cast<int>(waves);
    const int all_waves = full_waves + (waves > static_cast<float>(full_waves) ? 1 : 0);
    return static_cast<float>(all_waves * (keys + SplitCosts::kTile + SplitCosts::kSplit) +
                              SplitCosts::kCombine + splits * SplitCosts::kCombineSplit);
  }
};

/// A work tile that is split: its splits' place among all results, and their number.
struct alignas(8) SplitTile {
  int first = 0;
  int splits = 0;
};

/// The split work tiles of a varlen batch, which index_sequences lists for combine_splits.
struct SplitList {
  SplitTile* tiles = nullptr;
  int* size = nullptr;
};

}  // namespace rapt::cuda
