// The rows of the caller's tensors that a block works on, and their prefetching.
#pragma once

#include "cpu/kernels/prefetcher.hpp"
#include "cpu/tasks.hpp"
#include "rules/floats.hpp"

namespace rapt::cpu::RAPT_ISA {

/// One query of a tile.
struct Query {
  int lane;
  int head;
  int row;
  i64 index;  ///< Its `Call::row_index`.
};

class BlockRows {
 public:
  BlockRows(const Call& call, const Block& block) : call_(call), block_(block) {}

  [[nodiscard]] const Sequence& sequence() const { return sequence_; }
  [[nodiscard]] int kv_head() const { return block_.kv_head; }
  [[nodiscard]] ChosenKeys chosen() const { return block_.chosen; }
  /// Whether the GEMMs are those of few_queries.hpp.
  [[nodiscard]] bool few() const { return tiling_.few(); }
  [[nodiscard]] int queries_each() const { return static_cast<int>(tiling_.queries()); }
  /// Of the sequence, for one key head.
  [[nodiscard]] i64 queries() const { return tiling_.queries(); }
  [[nodiscard]] bool is_long() const {
    return min<i64>(queries(), sequence_.k_rows) > i64{2} * kTile;
  }
  /// Of forward's GEMMs, and of the scores in backward.
  [[nodiscard]] GemmKind gemm_kind() const { return kind_unless(kScores); }
  [[nodiscard]] GemmKind gradient_gemm_kind() const { return kind_unless(kAllButScores); }
  /// Asks for the pass to be repeated.
  void need(FloatGemms gemms) const {
    if (!call_.repeats) __atomic_fetch_or(&float_gemms(), gemms, __ATOMIC_RELAXED);
  }
  [[nodiscard]] QueryTile tile(int index) const {
    QueryTile tile = tiling_.tile(block_.kv_head, block_.first_tile + index);
    tile.heads.end += (block_.kv_heads - 1) * tile.heads.size();
    return tile;
  }

  /// Of q (0), k (1) or v (2), for key head number `head` of the block.
  [[nodiscard, gnu::flatten]] float descale(int which, int head = 0) const {
    return descale_at(call_.operands.descale[which], sequence_.batch, block_.kv_head + head);
  }

  /// The offset of a query's row, in a tensor that has one for each.
  [[nodiscard]] i64 start_of(const Strided& tensor, Query query) const {
    return tensor.offset(sequence_.batch, query.head, sequence_.q_start + query.row);
  }

  // Of q and k or their gradients, and of the tensors whose rows are as long as a value.
  [[nodiscard]] Rows like_q(const Strided& tensor, QueryTile tile) const {
    return {tensor, sequence_.batch, tile, sequence_.q_start, call_.problem.head_dim};
  }
  [[nodiscard]] Rows like_out(const Strided& tensor, QueryTile tile) const {
    return {tensor, sequence_.batch, tile, sequence_.q_start, call_.problem.value_dim};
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
    if (block_.chosen.keys != nullptr) return;
    for (int index = 0; tensor.present && index < block_.tiles; ++index) {
      const QueryTile queries = tile(index);
      if (sequence_.keys_of_any(queries.rows).intersect(keys).empty()) continue;
      prefetcher.add({tensor, sequence_.batch, queries, 0, keys.size(), keys.begin});
    }
  }

  /// What forward saves for backward.
  [[gnu::noinline]] void fetch_saved(Prefetcher& prefetcher, QueryTile tile) const {
    if (call_.operands.saved == nullptr) return;
    const int rows = tile.rows.size();
    const int columns = call_.problem.value_dim;
    for (int head = tile.heads.begin; head < tile.heads.end; ++head) {
      const i64 first = call_.row_index(sequence_, head, tile.rows.begin);
      prefetcher.add(&call_.saved_row(first), 0, 1, rows * static_cast<int>(sizeof(SavedRow)));
      if (call_.operands.residual.present) continue;
      if (const u8* residual = call_.residual(sequence_, head, tile.rows.begin)) {
        prefetcher.add(residual, 2 * i64{columns}, ceil_div(rows, 2), 2 * columns);
      }
    }
  }

 private:
  [[nodiscard]] u8& float_gemms() const {
    return call_.float_gemms[i64{sequence_.index} * call_.problem.kv_heads + block_.kv_head];
  }

  [[nodiscard]] GemmKind kind_unless(FloatGemms gemms) const {
    if (few() || call_.gemm_kind == GemmKind::floats) return GemmKind::floats;
    const bool marked = call_.repeats && (float_gemms() & gemms) != 0;
    return marked || has_only_tiny_values() ? GemmKind::floats : call_.gemm_kind;
  }

  /// The bfloat16 instructions flush subnormals, which would cost such values their digits.
  [[nodiscard, gnu::noinline]] bool has_only_tiny_values() const {
    bool tiny = call_.problem.kv_type == Scalar::bfloat16;
    for (int key = 0; tiny && key < sequence_.k_rows; ++key) {
      const u16* const row = RowStarts(v({key, key + 1})).at<u16>(0);
      for (int column = 0; tiny && column < call_.problem.value_dim; ++column) {
        tiny = (row[column * call_.operands.v.column] & 0x7fff) < 0x0d80;  // 2^-100
      }
    }
    return tiny;
  }

  [[nodiscard]] Rows of_keys(const Strided& tensor, Range keys, int columns) const {
    const QueryTile tile{{block_.kv_head, block_.kv_head + 1}, keys};
    const PageTable* pages = call_.operands.pages.table.present ? &call_.operands.pages : nullptr;
    return {tensor, sequence_.batch,   tile, sequence_.k_start, columns, 0,
            pages,  block_.chosen.keys};
  }

  const Call& call_;
  const Block& block_;
  const Sequence& sequence_ = *block_.sequence;
  Tiling tiling_{sequence_.q_rows, call_.problem.group()};
};

/// Spreads the prefetching of a block's query tiles over the last few key tiles before their use.
struct PrefetchSpread {
  int done = 0;

  /// Calls `fetch(index)` for those of `tiles` that are due with `key_tiles` to go, counting this.
  void step(int tiles, int key_tiles, auto fetch) {
    constexpr int kMaxKeyTiles = 4;
    if (key_tiles > kMaxKeyTiles) return;
    for (int left = ceil_div(tiles - done, key_tiles); left > 0; --left) fetch(done++);
  }
};

}  // namespace rapt::cpu::RAPT_ISA
