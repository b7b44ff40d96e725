// The steps of a backward work item: the tiles of queries that see its keys, for each of its heads.
#pragma once

#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda {

/// Goes from the last tile to the first, heads innermost. All key tiles of a causal head then
/// reach a tile of dQ after the same number of steps, so one that starts a little later than its
/// neighbour finds the neighbour's contribution already there. A whole warp uses it.
template <bool kMask, int kQueries, int kKeys>
class QueryWalk {
 public:
  /// With several splits, an item takes every nth (tile, head) pair. Which ones does not
  /// depend on the keys, so the contributors to a tile of dQ all belong to one split.
  RAPT_INLINE QueryWalk(const Strided& mask_cells, const WorkItem& item, const GradientSums& sums)
      : mask_cells_(mask_cells), item_(item), sums_(sums) {
    const u32 splits = sums.splits;
    const u32 kv_head = item.head / splits;
    const u32 split = item.head - kv_head * splits;
    first_head_ = kv_head * sums.group;
    const Range keys = tile_range(item.tile, kKeys).meet({0, item.sequence.k_rows});
    Range queries = item.sequence.queries_of_any(keys);
    if (kMask && (sums.group == 1 || mask_cells.head == 0)) {
      queries = visible_span<true>(mask_cells, item.sequence.batch, first_head_, queries, keys);
    }
    const Range tiles = queries.tiles(kQueries);
    const auto own_pairs_before = [&](u32 tile) {
      return (tile * sums.group + splits - 1 - split) / splits;
    };
    const u32 end = own_pairs_before(tiles.end);
    candidates_ = end - own_pairs_before(tiles.begin);
    last_pair_ = (end - 1) * splits + split;
  }

  [[nodiscard]] RAPT_INLINE int steps() const {
    if constexpr (!kMask) return candidates().end;
    return count_visible(candidates(), [&](int step) { return flags_of(step); });
  }

  /// Calls `visit(query_tile, head, flags)`.
  template <class Visit>
  RAPT_INLINE void for_each(Visit visit) const {
    for_each_visible(
        candidates(), [&](int step) { return flags_of(step); },
        [&](int step, u32 flags) { visit(tile_of(step), head_of(step), flags); });
  }

  /// How many earlier key tiles add to this tile of dQ.
  [[nodiscard]] RAPT_INLINE int rank(int query_tile, int head) const {
    const Range rows = tile_range(query_tile, kQueries);
    const Range earlier{item_.sequence.keys_of_any(rows).begin / kKeys, item_.tile};
    if constexpr (!kMask) return earlier.size();
    return count_visible(earlier, [&](int key_tile) {
      return classify<kMask>(mask_cells_, item_.sequence, head, rows, tile_range(key_tile, kKeys));
    });
  }

 private:
  [[nodiscard]] RAPT_INLINE Range candidates() const { return {0, candidates_}; }
  [[nodiscard]] RAPT_INLINE u32 tiles() const { return static_cast<u32>(candidates_) / sums_.group; }
  [[nodiscard]] RAPT_INLINE u32 pair_of(int step) const { return last_pair_ - step * sums_.splits; }
  [[nodiscard]] RAPT_INLINE int tile_of(int step) const { 
    if (sums_.heads_outermost) return last_pair_ / sums_.group - step % tiles();
    return pair_of(step) / sums_.group; }
  [[nodiscard]] RAPT_INLINE int head_of(int step) const {
    return first_head_ + (sums_.heads_outermost ? step / tiles() : pair_of(step) % sums_.group);
  }

  /// Queries past the end are hidden too, since a bias may hold anything there.
  [[nodiscard]] RAPT_INLINE u32 flags_of(int step) const {
    const Range rows = tile_range(tile_of(step), kQueries);
    const u32 flags =
        classify<kMask>(mask_cells_, item_.sequence, head_of(step), rows, tile_range(item_.tile, kKeys));
    return flags != 0 && rows.end > item_.sequence.q_rows ? flags | kCutByBand : flags;
  }

  const Strided& mask_cells_;
  const WorkItem& item_;
  const GradientSums& sums_;
  int candidates_;
  u32 last_pair_;
  int first_head_;
};

}  // namespace rapt::cuda
