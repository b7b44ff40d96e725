// The rows of the caller's tensors that a block works on, and their prefetching.
#pragma once

#include "cpu/kernels/prefetcher.hpp"
#include "cpu/tasks.hpp"

namespace rapt::cpu::RAPT_ISA {

class BlockRows {
 public:
  BlockRows(const Call& call, const Block& block)
      : call_(call), block_(block), tiling_(block.sequence->q_rows, call.problem.group()) {}

  [[nodiscard]] bool few() const { return tiling_.few(); }
  [[nodiscard]] int queries_each() const { return static_cast<int>(tiling_.queries()); }
  [[nodiscard]] GemmKind gemm_kind() const { return few() ? GemmKind::floats : call_.gemm_kind; }
  [[nodiscard]] QueryTile tile(int index) const {
    QueryTile tile = tiling_.tile(block_.kv_head, block_.first_tile + index);
    tile.heads.end += (block_.kv_heads - 1) * tile.heads.size();
    return tile;
  }

  // Of q and k or their gradients, and of the tensors whose rows are as long as a value.
  [[nodiscard]] Rows like_q(const Strided& tensor, QueryTile tile) const {
    return Rows::of_queries(tensor, *block_.sequence, tile, call_.problem.head_dim);
  }
  [[nodiscard]] Rows like_out(const Strided& tensor, QueryTile tile) const {
    return Rows::of_queries(tensor, *block_.sequence, tile, call_.problem.value_dim);
  }
  [[nodiscard]] Rows like_k(const Strided& tensor, Range keys) const {
    return of_keys(tensor, keys, call_.problem.head_dim);
  }
  [[nodiscard]] Rows like_v(const Strided& tensor, Range keys) const {
    return of_keys(tensor, keys, call_.problem.value_dim);
  }
  [[nodiscard]] Rows k(Range keys) const { return like_k(call_.operands.k, keys); }
  [[nodiscard]] Rows v(Range keys) const { return like_v(call_.operands.v, keys); }

  /// K, V and the biases of a tile of keys, which may be empty.
  [[gnu::noinline]] void fetch_keys(Prefetcher& prefetcher, Range keys) const {
    if (keys.empty()) return;
    prefetcher.add(k(keys));
    prefetcher.add(v(keys));
    for (const Strided& bias : call_.operands.bias) fetch_scores(prefetcher, bias, keys);
  }

  /// A tensor in the shape of a bias, if it is present, for the tiles that see these keys.
  [[gnu::noinline]] void fetch_scores(Prefetcher& prefetcher, const Strided& tensor,
                                      Range keys) const {
    for (int index = 0; tensor.present && index < block_.tiles; ++index) {
      const QueryTile queries = tile(index);
      if (block_.sequence->keys_of_any(queries.rows).intersect(keys).empty()) continue;
      prefetcher.add({tensor, block_.sequence->batch, queries, 0, keys.size(), keys.begin});
    }
  }

  /// What forward saves for backward.
  [[gnu::noinline]] void fetch_saved(Prefetcher& prefetcher, QueryTile tile) const {
    if (call_.operands.saved == nullptr) return;
    const int rows = tile.rows.size();
    const int columns = call_.problem.value_dim;
    for (int head = tile.heads.begin; head < tile.heads.end; ++head) {
      const i64 first = call_.row_index(*block_.sequence, head, tile.rows.begin);
      prefetcher.add(&call_.saved_row(first), 0, 1, rows * static_cast<int>(sizeof(SavedRow)));
      if (const u8* residual = call_.residual(first)) {
        prefetcher.add(residual, 2 * i64{columns}, ceil_div(rows, 2), 2 * columns);
      }
    }
  }

 private:
  [[nodiscard]] Rows of_keys(const Strided& tensor, Range keys, int columns) const {
    return Rows::of_keys(tensor, *block_.sequence, block_.kv_head, keys, columns,
                         call_.operands.pages);
  }

  const Call& call_;
  const Block& block_;
  Tiling tiling_;
};

/// Spreads the prefetching of a block's query tiles over the last few key tiles before their use.
class PrefetchSpread {
 public:
  explicit PrefetchSpread(int tiles) : tiles_(tiles) {}

  /// The query tiles to fetch now, with `key_tiles` to go, this one included.
  Range next(int key_tiles) {
    constexpr int kMaxKeyTiles = 4;
    const int first = done_;
    if (key_tiles <= kMaxKeyTiles) done_ += ceil_div(tiles_ - done_, key_tiles);
    return {first, done_};
  }

 private:
  int tiles_;
  int done_ = 0;
};

}  // namespace rapt::cpu::RAPT_ISA
