// The buffers of split-KV in a Hopper forward kernel, and the launch that combines its splits.
#pragma once

#include "cuda/families/family.hpp"
#include "cuda/plan/last_wave.hpp"

namespace rapt::cuda {

/// A plan has no pointers. A call gives them to a copy of it.
struct SplitKv {
  LastWave last_wave{};
  VarlenSplits varlen{};  ///< Without `blocks` unless the device chooses the splits.
  int value_dim = 0;
  int tile_warps = 0;  ///< The fragments of 16 rows in a work tile.

  [[nodiscard]] bool by_lengths() const { return varlen.blocks > 0; }

  [[nodiscard]] SplitKv with_buffers(Call& call) const {
    SplitKv own = *this;
    if (by_lengths()) own.varlen.list = {call.take<SplitTile>(results() / 2), call.take<int>(1)};
    own.last_wave.results =
        call.take<char>(i64{results()} * tile_warps * LastWave::warp_bytes(value_dim));
    return own;
  }

  /// Comes after the main kernel.
  void combine(Call& call, Scalar type, const RowResults& rows) const {
    if (results() == 0) return;
    const int warps = tile_warps * ceil_div(value_dim, CombineSplitsConfig::kColumns);
    constexpr int kCombinersPerSm = 4;  // One wave, since a list is often empty.
    call.launch(CombineSplitsConfig{type, by_lengths()},
                CombineSplitsParams{last_wave, rows, value_dim, tile_warps, varlen.list},
                by_lengths() ? kCombinersPerSm * varlen.blocks
                             : ceil_div(last_wave.work_tiles * warps, CombineSplitsConfig::kWarps));
  }

  void describe(std::ostream& text) const {
    if (last_wave.split()) {
      text << "; split-KV: " << last_wave.work_tiles << " work tile(s) split " << last_wave.splits
           << " ways to fill the GPU";
    } else if (by_lengths()) {
      text << "; split-KV of the sequences that would leave SMs idle";
    }
  }

 private:
  [[nodiscard]] int results() const {
    if (by_lengths()) return VarlenLoad::most_results(varlen.blocks);
    return last_wave.split() ? last_wave.work_tiles * last_wave.splits : 0;
  }
};

}  // namespace rapt::cuda
