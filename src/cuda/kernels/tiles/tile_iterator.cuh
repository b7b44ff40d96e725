// Tile iterators: the non-empty tiles that the mainloop of a work tile visits. A whole warp uses an
// iterator, and its lanes ask the tile source about 32 candidate tiles at once.
#pragma once

#include "cuda/kernels/gradient_params.hpp"
#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda {

struct Iteration {
  int tile;
  int head;   ///< The query head.
  u32 flags;  ///< `TileFlags`; 0 after the last iteration.
};

struct Lanes {
  static constexpr int kLanes = ptx::kWarpThreads;
  static RAPT_INLINE int lane() { return ptx::lane(); }
  static RAPT_INLINE int least(int own) { return __reduce_min_sync(ptx::kAllLanes, own); }
  static RAPT_INLINE int greatest(int own) { return __reduce_max_sync(ptx::kAllLanes, own); }
};

template <class FlagsOf>
RAPT_INLINE int count_visible(Range candidates, FlagsOf flags_of) {
  int count = 0;
#pragma unroll 1
  for (int first = candidates.begin; first < candidates.end; first += ptx::kWarpThreads) {
    const int mine = first + ptx::lane();
    count += __popc(ptx::ballot(mine < candidates.end && flags_of(mine) != 0));
  }
  return count;
}

/// The key tiles that add to a tile of dQ.
struct Contributors {
  int first;
  int last;
  int count;
};

/// Those among `tiles` that a sparse mask does not hide from the `tile`th 64 queries.
template <int kKeys>
RAPT_INLINE Contributors contributors_among(Range tiles, const SparseMask& mask, BatchIndex batch,
                                            int head, int tile) {
  constexpr u32 kEntries = kKeys / SparseMask::kSide;
  static_assert(kKeys == 64 || kKeys == 128 || kKeys == 192);
  constexpr u32 kEveryNth = kEntries == 1 ? ~0U : kEntries == 2 ? 0x55555555U : 0x49249249U;
  const SparseMask::Row row = mask.row(mask.matrix_of(batch, head), tile);
  Contributors all{tiles.end, -1, 0};
#pragma unroll 1
  for (int i = 0; i < row.count; ++i) {
    const auto group = mask.at<const SparseMask::Group>(row.groups)[i];
    const u32 visible = group.visible_in({tiles.begin * int{kEntries}, tiles.end * int{kEntries}});
    if (visible == 0) continue;
    const u32 first_entry = group.index * SparseMask::kGroupEntries;
    const u32 tile_starts = kEveryNth << (kEntries - 1 - (first_entry + kEntries - 1) % kEntries);
    u32 repeats = 0;  // The entries that follow a visible one in their tile.
#pragma unroll
    for (u32 step = 1; step < kEntries; ++step) repeats = (repeats | visible) << 1 & ~tile_starts;
    // A tile may straddle two groups.
    const int first = (first_entry + __ffs(visible) - 1) / kEntries;
    all = {min(all.first, first), static_cast<int>((first_entry + 31 - __clz(visible)) / kEntries),
           all.count + __popc(visible & ~repeats) - int{first == all.last}};
  }
  return all;
}

/// The key tiles of a tile of queries, first to last.
template <ScoreOptions kOptions, int kQueries, int kKeys>
class KeyTiles {
 public:
  static constexpr bool kSparse = TileSource<kOptions>::kSparse;

  RAPT_INLINE KeyTiles(const ScoreParams& params, const WorkTile& work_tile)
      : params_(params), work_tile_(work_tile) {
    const Range rows =
        tile_range(work_tile.tile, kQueries).intersect({0, work_tile.sequence.q_rows});
    const auto source = tile_source<kOptions>(params);
    Range keys = work_tile.sequence.keys_of_any(rows);
    keys = source.template trim<false, Lanes>(work_tile.sequence.batch, work_tile.head, keys, rows);
    candidates_ = keys.tiles(kKeys);
  }

  [[nodiscard]] RAPT_INLINE Range candidates() const { return candidates_; }
  [[nodiscard]] RAPT_INLINE Iteration iteration(int candidate, u32 flags) const {
    return {candidate, work_tile_.head, flags};
  }

  [[nodiscard]] RAPT_INLINE u32 flags_of(int candidate) const {
    return tile_source<kOptions>(params_).classify(work_tile_.sequence, work_tile_.head,
                                                   tile_range(work_tile_.tile, kQueries),
                                                   tile_range(candidate, kKeys));
  }

 protected:
  Range candidates_;

 private:
  const ScoreParams& params_;
  const WorkTile& work_tile_;
};

/// The transpose, for backward: the query tiles of a tile of keys, for each head of its GQA group.
///
/// They run from last to first, with heads innermost. All key tiles of a causal head then reach a
/// tile of dQ after the same number of iterations, so a CTA that starts a little later than its
/// neighbour finds the neighbour's contribution already added.
///
/// If it is `kIndexed`, a `QueryIndex` supplies the candidates, and none of them is empty.
template <ScoreOptions kOptions, int kQueries, int kKeys, bool kIndexed = false>
class QueryTiles {
 public:
  static constexpr bool kSparse = TileSource<kOptions>::kSparse && !kIndexed;

  /// With n splits, a work tile takes every nth (tile, head) pair. Without an index, which ones
  /// does not depend on the keys, so all contributors to a tile of dQ belong to one split.
  RAPT_INLINE QueryTiles(const ScoreParams& params, const WorkTile& work_tile,
                         const GradientSums& sums, const QueryIndex* index = nullptr)
      : params_(params), work_tile_(work_tile), sums_(sums), index_(index) {
    const u32 splits = sums.splits;
    u32 kv_head = work_tile.head;
    const u32 split = divmod(kv_head, splits);
    first_head_ = kv_head * sums.group;
    const Range keys = tile_range(work_tile.tile, kKeys).intersect({0, work_tile.sequence.k_rows});
    Range queries = work_tile.sequence.queries_of_any(keys);
    const auto source = tile_source<kOptions>(params);
    if (!kIndexed && (sums.group == 1 || !source.varies_by_head())) {
      queries =
          source.template trim<true, Lanes>(work_tile.sequence.batch, first_head_, queries, keys);
    }
    const Range tiles = queries.tiles(kQueries);
    const auto own_pairs_before = [&](u32 tile) {
      u32 pairs = tile * sums.group;
      if (kIndexed && tile > 0) pairs = index->rank(line(), tile);
      return (pairs + splits - 1 - split) / splits;
    };
    const u32 end = own_pairs_before(tiles.end);
    candidates_ = end - own_pairs_before(tiles.begin);
    last_pair_ = (end - 1) * splits + split;
  }

  [[nodiscard]] RAPT_INLINE Range candidates() const { return {0, static_cast<int>(candidates_)}; }

  [[nodiscard]] RAPT_INLINE Iteration iteration(u32 candidate, u32 flags) const {
    if constexpr (kIndexed) {
      u32 tile = index_->select(line(), last_pair_ - candidate * sums_.splits);
      const int head = first_head_ + divmod(tile, sums_.group);
      return {static_cast<int>(tile), head, flags};
    }
    if (sums_.group == 1) {
      return {static_cast<int>(last_pair_ - candidate * sums_.splits), first_head_, flags};
    }
    u32 tile = last_pair_ - (sums_.heads_outermost ? 0 : candidate * sums_.splits);
    u32 head = divmod(tile, sums_.group);
    if (sums_.heads_outermost) {
      head = candidate;
      tile -= divmod(head, candidates_ / sums_.group);
    }
    return {static_cast<int>(tile), static_cast<int>(first_head_ + head), flags};
  }

  /// Queries past the end are masked too, since a bias may hold anything there.
  [[nodiscard]] RAPT_INLINE u32 flags_of(int candidate) const {
    const Iteration at = iteration(candidate, 0);
    const u32 flags = flags_at(at, work_tile_.tile);
    return flags != 0 && (at.tile + 1) * kQueries > work_tile_.sequence.q_rows
               ? flags | kPartialByBand
               : flags;
  }

  /// The index of the iteration's `LseDeltaTile`, and of its dQ accumulator.
  [[nodiscard]] RAPT_INLINE int number(const Iteration& at) const {
    return sums_.number(work_tile_.sequence, at.head, at.tile * kQueries);
  }

  /// How many earlier key tiles add to the iteration's dQ. Only deterministic mode needs it. If
  /// `kSparse`, a whole warp asks about one iteration.
  [[nodiscard]] RAPT_INLINE int rank(const Iteration& at) const {
    if (!sums_.repeatable) return 0;
    const u32 first_key = work_tile_.sequence.keys_of_any(tile_range(at.tile, kQueries)).begin;
    const Range earlier{static_cast<int>(first_key / kKeys), work_tile_.tile};
    if constexpr (kIndexed) {
      const BatchIndex batch = work_tile_.sequence.batch;
      return contributors_among<kKeys>(earlier, params_.sparse_mask, batch, at.head, at.tile).count;
    }
    if constexpr (!kSparse) return earlier.size();
    return count_visible(earlier, [&](int key_tile) { return flags_at(at, key_tile); });
  }

 private:
  [[nodiscard]] RAPT_INLINE u32 flags_at(const Iteration& at, int key_tile) const {
    return tile_source<kOptions>(params_).classify(
        work_tile_.sequence, at.head, tile_range(at.tile, kQueries), tile_range(key_tile, kKeys));
  }

  [[nodiscard]] RAPT_INLINE const QueryIndex::Word* line() const {
    return index_->line(params_.sparse_mask.matrix_of(work_tile_.sequence.batch, first_head_),
                        work_tile_.tile);
  }

  const ScoreParams& params_;
  const WorkTile& work_tile_;
  const GradientSums& sums_;
  const QueryIndex* index_;
  u32 candidates_;
  u32 last_pair_;
  int first_head_;
};

/// `Tiles`, such as `KeyTiles` or `QueryTiles`, numbers the candidates and classifies them.
template <class Tiles>
class TileIterator : public Tiles {
 public:
  template <class... Arguments>
  explicit RAPT_INLINE TileIterator(const Arguments&... arguments)
      : Tiles(arguments...), first_(this->candidates().begin - ptx::kWarpThreads) {}

  [[nodiscard]] RAPT_INLINE int iterations() const {
    if constexpr (!Tiles::kSparse) return this->candidates().size();
    return count_visible(this->candidates(), [&](int i) { return this->flags_of(i); });
  }

  RAPT_INLINE Iteration next() {
    u32 left = ptx::ballot(flags_ != 0);
#pragma unroll 1
    while (left == 0) {
      first_ += ptx::kWarpThreads;
      if (first_ >= this->candidates().end) return {};
      const int mine = first_ + ptx::lane();
      flags_ = mine < this->candidates().end ? this->flags_of(mine) : 0;
      left = ptx::ballot(flags_ != 0);
    }
    const int lane = __ffs(left) - 1;
    const u32 flags = ptx::shfl(flags_, lane);
    if (ptx::lane() == lane) flags_ = 0;
    return this->iteration(first_ + lane, flags);
  }

 private:
  int first_;      ///< The candidate of lane 0.
  u32 flags_ = 0;  ///< Of this lane's candidate; cleared once it has been visited.
};

}  // namespace rapt::cuda
