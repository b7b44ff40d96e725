// A warp's work in forward.cu and backward.cu, and its way through the list of keys.
#pragma once

#include "cuda/families/chosen/products.cuh"
#include "cuda/kernels/tiles/chosen_query.cuh"

namespace rapt::cuda::chosen {

/// 16 slots of a list. A negative key is none, or one that the band hides, and has no rows.
struct KeyTile {
  InLanes<int> keys;
  RowAddresses k;
  RowAddresses v;
};

/// Up to 16 heads of one query and key head, and one block of the result's columns.
struct Task {
  Sequence sequence;
  int query;  ///< Within the sequence.
  int kv_head;
  Range heads;
  int column;

  /// Returns whether `number` stands for a task. Neighbouring numbers have the same list.
  template <int kColumns, int kColumnBlocks>
  RAPT_INLINE bool find(const auto& params, u32 number) {
    column = divmod(number, kColumnBlocks) * kColumns;
    const int first = divmod(number, ceil_div(params.group, kTileHeads)) * kTileHeads;
    WorkTile found;
    if (!find_query(params.schedule, number, found)) return false;
    sequence = found.sequence;
    query = found.tile;
    kv_head = found.head;
    heads = {kv_head * params.group + first,
             kv_head * params.group + min(first + kTileHeads, params.group)};
    return true;
  }

  // Of the lane's two rows. One that does not exist repeats the last head.
  [[nodiscard]] RAPT_INLINE bool exists(int half) const {
    return heads.begin + lane_row() + 8 * half < heads.end;
  }
  [[nodiscard]] RAPT_INLINE int head(int half) const {
    return min(heads.begin + lane_row(ptx::lane_here()) + 8 * half, heads.end - 1);
  }

  /// In a tensor that has the rows of q.
  [[nodiscard]] RAPT_INLINE i64 offset(const Strided& tensor, int head) const {
    return tensor.offset(sequence.batch, head, sequence.q_start + query);
  }

  template <class Rows>
  [[nodiscard]] RAPT_INLINE RowAddresses rows(const Strided& tensor) const {
    const int own = heads.begin + ptx::lane_here();
    return {own < heads.end ? Rows::address(tensor, offset(tensor, own)) : 0};
  }

  /// Calls `visit(tile)` for the tiles that have a key, in every `splits`th 32 slots from the
  /// `split`th on. Returns whether an entry among those is bad, and reports it.
  template <class Keys>
  RAPT_INLINE bool for_each_tile(const auto& params, int split, int splits, auto visit) const {
    constexpr int kLanes = ptx::kWarpThreads;
    const KeyList list(params.key_indices, params.choice, sequence, kv_head, query);
    const int slots = sequence.index >= 0 ? params.choice.slots() : 0;
    bool bad = false;
#pragma unroll 1
    for (int slot = split * kLanes; slot < slots; slot += splits * kLanes) {
      int key = list.key(slot + ptx::lane());
      bad |= key == kBadKey;
      if (!sees_key(sequence, query, key)) key = kNoKey;
      const auto row_in = [&](const Strided& cache) -> u64 {
        if (key < 0) return 0;
        return Keys::address(
            cache, params.pages.offset(cache, sequence.batch, kv_head, sequence.k_start + key));
      };
      const u64 k = row_in(params.k.layout);
      const u64 v = row_in(params.v.layout);
      const u32 seen = ptx::ballot(key >= 0);
#pragma unroll 1
      for (int first = 0; first < kLanes; first += 16) {
        if ((seen >> first & 0xffff) != 0) visit(KeyTile{{key, first}, {k, first}, {v, first}});
      }
    }
    if (bad) *params.status = 1;
    return ptx::any(bad);
  }
};

}  // namespace rapt::cuda::chosen
