// The feed: one warp says where the rows of each tile of keys lie, and other warps load them. So
// the loaders know nothing of bands, masks, lists or page tables, and never wait for a lookup.
#pragma once

#include "cuda/families/latent/config.hpp"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/ptx/cp_async.cuh"

namespace rapt::cuda::hopper::latent {

// Flags above the `TileFlags`.
inline constexpr u32 kLastTile = 1U
                                 << kTileFlagBits;  ///< Of its work tile, which has at least one.
inline constexpr u32 kBadEntry = 2U << kTileFlagBits;  ///< In the list, so the results must be NaN.

struct alignas(16) TileHeader {
  int first;  ///< The first key, unless they come from a list.
  int rows;   ///< Those that hold keys. The rest are zeros.
  u32 flags;
};
static_assert(sizeof(TileHeader) == kHeaderBytes);

struct alignas(8) Place {
  u32 page;  ///< 0 if there are no pages.
  u32 row;
};
static_assert(sizeof(Place) == kPlaceBytes);

/// A message of the feed. For TMA, it has room only for the first place.
struct KeyTile {
  TileHeader header;
  Place places[kKeys];
};

/// Feeds one work tile: either `walk_tiles`, or any number of `add_list` and then `end_list`.
template <bool kPaged, bool kEveryRow, class FeedPipeline>
class Feed {
 public:
  RAPT_INLINE Feed(FeedPipeline& pipeline, const PageTable& pages, const Sequence& sequence)
      : pipeline_(pipeline), pages_(pages), sequence_(sequence) {
    pipeline_.peek().wait_until_empty();
  }

  /// Feeds the tiles of a `TileIterator`, or one without keys if it has none.
  RAPT_INLINE void walk_tiles(auto tiles) {
    auto now = tiles.next();
#pragma unroll 1
    do {
      const auto next = tiles.next();
      const int first = now.tile * kKeys;
      const int rows = now.flags == 0 ? 0 : min(sequence_.k_rows - first, kKeys);
      publish<false>({first, rows, now.flags | (next.flags == 0 ? kLastTile : 0)});
      now = next;
    } while (now.flags != 0);
  }

  /// Packs into full tiles the keys within `window` that `query` sees among some slots of its list.
  /// Each lane has `kInFlight` loads under way at once.
  template <int kInFlight>
  RAPT_INLINE void add_list(const KeyList& list, Range slots, int query, Range window) {
    const bool is_wide = list.indices.type == Scalar::int64;
    window = window.intersect(sequence_.keys_of_all({query, query + 1}));
#pragma unroll 1
    for (int first = slots.begin; first < slots.end; first += kInFlight * ptx::kWarpThreads) {
      const auto slot_of = [&](int i) { return first + i * ptx::kWarpThreads + ptx::lane_here(); };
      // As two words, since a branch on the type, or extending the sign, would wait for each load.
      u32 words[kInFlight][2];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const u32 index = static_cast<u32>(min(slot_of(i), slots.end - 1)) / list.choice.block;
        const u32* const entry =
            list.indices.at<u32>((list.start + index * list.indices.column) << int{is_wide});
        words[i][0] = ptx::ld_global(entry);
        words[i][1] = is_wide ? ptx::ld_global(entry + 1) : 0;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const i64 entry = is_wide ? static_cast<i64>(u64{words[i][1]} << 32 | words[i][0])
                                  : static_cast<int>(words[i][0]);
        const u32 slot = slot_of(i);
        const int key = chosen_key(entry, slot % list.choice.block, list.choice.block, list.k_rows);
        bad_ |= key == kBadKey;
        append(key, slot < slots.end && window.contains(key));
      }
    }
  }

  RAPT_INLINE void end_list(int* status) {
    const bool bad = ptx::any(bad_);
    if (bad) *status = 1;
    publish<true>(
        {0, filled_, kLastTile | (filled_ < kKeys ? kPartialByBand : 0) | (bad ? kBadEntry : 0)});
  }

 private:
  [[nodiscard]] RAPT_INLINE KeyTile& current() const {
    return pipeline_.peek().template message<KeyTile>();
  }

  /// A full tile is published only once another key has come, which shows that it is not the last.
  RAPT_INLINE void append(int key, bool wanted) {
    const u32 lanes = ptx::ballot(wanted);
    const int row = filled_ + __popc(lanes & ((1U << ptx::lane_here()) - 1));
    filled_ += __popc(lanes);
    if (wanted && row < kKeys) current().places[row].row = key;
    if (filled_ <= kKeys) return;
    publish<true>({0, kKeys, 0});
    filled_ -= kKeys;
    if (wanted && row >= kKeys) current().places[row - kKeys].row = key;
  }

  /// If `kListed`, the places hold the keys so far.
  template <bool kListed>
  RAPT_INLINE void publish(TileHeader header) {
    constexpr int kOwn = kEveryRow ? kKeys / ptx::kWarpThreads : 1;
    const auto row_of = [](int i) {
      return kEveryRow ? ptx::lane_here() + i * ptx::kWarpThreads : 0;
    };
    KeyTile& tile = current();
    __syncwarp();
    Place places[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      u32 key = kListed ? tile.places[row_of(i)].row : header.first + row_of(i);
      places[i] = {0, sequence_.k_start + key};
      if constexpr (kPaged) {
        places[i].row = divmod(key, pages_.page_size);
        if (row_of(i) < header.rows) places[i].page = pages_.entry(sequence_.batch, key);
      }
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) tile.places[row_of(i)] = places[i];
    tile.header = header;
    pipeline_.next().publish();
    if ((header.flags & kLastTile) == 0) pipeline_.peek().wait_until_empty();
  }

  FeedPipeline& pipeline_;
  const PageTable& pages_;
  const Sequence& sequence_;
  int filled_ = 0;  ///< The rows of the current tile.
  bool bad_ = false;
};

/// Calls `action(keys)` for each tile that is fed for the current work tile.
RAPT_INLINE void for_each_fed_tile(auto& pipeline, auto action) {
  bool is_last = false;
#pragma unroll 1
  while (!is_last) {
    const Stage stage = pipeline.next_full();
    const KeyTile& keys = stage.message<KeyTile>();
    is_last = ptx::any((keys.header.flags & kLastTile) != 0);
    action(keys);
    stage.release();
  }
}

/// Calls `action(work)` for each message of a pipeline, up to that of `end_work`.
template <class Work>
RAPT_INLINE void for_each_work(auto& pipeline, auto action) {
  for_each_message<Work>(pipeline, [&](const Work& work) {
    if (ptx::any(work.kv_head < 0)) return false;
    action(work);
    return true;
  });
}

template <class Work>
RAPT_INLINE void end_work(const Stage& stage) {
  stage.message<Work>().kv_head = -1;
  stage.publish();
}

/// Starts to bring a list into L2. A whole warp calls it.
RAPT_INLINE void prefetch_list(const KeyList& list, Range slots) {
  constexpr int kLineEntries = ptx::kLineBytes / 8;
  const Range entries = slots.tiles(list.choice.block).intersect({0, list.choice.entries});
  const Strided& indices = list.indices;
#pragma unroll 1
  for (int entry = entries.begin + ptx::lane_here() * kLineEntries; entry < entries.end;
       entry += ptx::kWarpThreads * kLineEntries) {
    ptx::prefetch_l2(
        indices.at<u8>((list.start + entry * indices.column) * bytes_of(indices.type)));
  }
}

}  // namespace rapt::cuda::hopper::latent
