// The work that the schedulers (forward.cpp, backward.cpp) hand to the kernels.
#pragma once

#include "cpu/isa.hpp"
#include "cpu/tiles.hpp"

namespace rapt::cpu {

/// What forward leaves for backward about one query: a probability is
/// `exp(score - maximum) * weight`. One log-sum would lose the weight beside a huge maximum.
struct SavedRow {
  float maximum;
  float weight;
  float sink_probability;
};

/// One call, as each of its tasks sees it.
struct Call {
  const Problem& problem;
  const Operands& operands;
  MaskBits mask;

  /// Query rows in the problem, over all heads.
  static i64 row_count(const Problem& problem) {
    return problem.shape_on(problem.q, problem.heads, 1).elements();
  }
  /// `saved` holds a `SavedRow` for each query, then for 16-bit types a byte for each element of
  /// the output: what rounding took from it.
  static i64 saved_bytes(const Problem& problem) {
    const int residual = problem.type == Scalar::float32 ? 0 : problem.value_dim;
    return row_count(problem) * static_cast<i64>(sizeof(SavedRow) + residual);
  }

  [[nodiscard]] constexpr i64 row_index(const Sequence& sequence, int head, int row) const {
    const i64 matrix = (problem.q.packed ? 0 : i64{sequence.index} * problem.heads) + head;
    return matrix * problem.q.rows + sequence.q_start + row;
  }
  [[nodiscard]] SavedRow& saved_row(i64 index) const {
    return static_cast<SavedRow*>(operands.saved)[index];
  }
  [[nodiscard]] u8* residual(i64 index) const {
    return static_cast<u8*>(operands.saved) + row_count(problem) * sizeof(SavedRow) +
           index * problem.value_dim;
  }
};

/// Some query tiles of one key head of one sequence, against some of its keys.
struct Region {
  const Sequence* sequence = nullptr;
  int kv_head = 0;
  i64 first_tile = 0;
  i64 tiles = 0;
  Range keys;  ///< Begins at a multiple of `kTile`.
};

/// Softmax over the keys seen so far, with a lane for each query of a tile.
struct Sums {
  float* maximum = nullptr;
  float* exact = nullptr;
  float* rounded = nullptr;  ///< The sum of the weights as the product with V saw them.

  Sums() = default;
  Sums(Arena& arena, int queries)
      : maximum(arena.floats(queries)),
        exact(arena.floats(queries)),
        rounded(arena.floats(queries)) {}
};

/// The unnormalised result of one query tile over some of its keys.
struct Partial {
  Sums sums;
  Matrix out;  ///< A row for each query.

  Partial() = default;
  Partial(Sums sums, Matrix out) : sums(sums), out(out) {}
  Partial(Arena& arena, const Problem& problem, int queries)
      : sums(arena, queries), out(arena.rows(queries, problem.value_dim)) {}
};

/// A thread's memory for the tile of keys at hand.
struct KeyBuffers {
  Matrix k;
  Matrix v;
  Matrix scores;
  Matrix staging;  ///< For rows on their way to or from a panel.

  KeyBuffers(Arena& arena, const Problem& problem)
      : k(arena.rows(kTile, problem.head_dim)),
        v(arena.rows(kTile, problem.value_dim)),
        scores(arena.panel(kTile)),
        staging(arena.rows(kTile, greater(problem.head_dim, problem.value_dim))) {}
};

/// A thread's memory for each query tile of its block.
struct ForwardTileBuffers {
  Matrix q;
  Matrix out;
  Sums sums;

  ForwardTileBuffers() = default;
  ForwardTileBuffers(Arena& arena, const Problem& problem)
      : q(arena.panel(problem.head_dim)), out(arena.panel(problem.value_dim)), sums(arena, kTile) {}
};

/// At most `kMaxBlockTiles` tiles. A task with only some of the keys has one, and fills `partial`.
struct ForwardTask {
  Region region;
  const Partial* partial = nullptr;
};

/// `scratch` holds `KeyBuffers`, and `ForwardTileBuffers` for each tile.
template <Isa>
void run_forward(const Call& call, const ForwardTask& task, Arena scratch);

/// Joins `count` partial results of the one tile of `region` into the first, and writes it out.
template <Isa>
void merge_forward(const Call& call, const Region& region, const Partial* partials, int count);

struct BackwardKeyBuffers : KeyBuffers {
  Matrix k_across;
  Matrix dscores;
  Matrix slopes;
  Matrix pairs;

  BackwardKeyBuffers(Arena& arena, const Problem& problem)
      : KeyBuffers(arena, problem),
        k_across(arena.rows(kTile / 2, problem.head_dim)),
        dscores(arena.panel(kTile)),
        slopes(arena.panel(kTile)),
        pairs(arena.panel(kTile)) {}
};

struct BackwardTileBuffers {
  Matrix q;
  Matrix dout;
  Matrix dq;
  Matrix q_rows;
  Matrix dout_rows;
  float* maximum = nullptr;
  float* weight = nullptr;
  float* delta = nullptr;  ///< dout . out - dlse

  BackwardTileBuffers() = default;
  BackwardTileBuffers(Arena& arena, const Problem& problem)
      : q(arena.panel(problem.head_dim)),
        dout(arena.panel(problem.value_dim)),
        dq(arena.panel(problem.head_dim)),
        q_rows(arena.rows(kTile, problem.head_dim)),
        dout_rows(arena.rows(kTile, problem.value_dim)),
        maximum(arena.floats(kTile)),
        weight(arena.floats(kTile)),
        delta(arena.floats(kTile)) {}
};

/// The float32 sums of dk and dv over all queries.
struct KeyGradients {
  Matrix dk;
  Matrix dv;

  KeyGradients(Arena& arena, const Problem& problem, int keys)
      : dk(arena.rows(keys, problem.head_dim)), dv(arena.rows(keys, problem.value_dim)) {}
};

struct BackwardCall : Call {
  const GradientOperands& gradients;
  int block_tiles = 1;
  float* sink_terms = nullptr;  ///< Each query's part of dsinks, by `row_index`.
};

/// dq needs all the keys in `region`; dk and dv need all its query tiles.
struct BackwardTask {
  Region region;
  bool dq = true;
  bool dkv = true;
};

/// Float32 sums of the biases' gradients that no other thread is adding to.
struct BiasSums {
  Strided of[2];
};

/// `scratch` holds `BackwardKeyBuffers`, `BackwardTileBuffers` for each tile of a block, and
/// `KeyGradients` for the task's keys.
template <Isa>
void run_backward(const BackwardCall& call, const BackwardTask& task, const BiasSums& dbias,
                  Arena scratch);

/// Rounds `count` floats into a tensor, `stride` elements apart from `offset` on.
template <Isa>
void store_floats(const float* from, int count, const Strided& to, i64 offset, i64 stride);

/// How many query tiles of `floats` each make a block that stays in a core's second-level cache.
constexpr int tiles_in_cache(i64 floats) {
  constexpr i64 kCacheFloats = 384 * 1024 / 4;
  return static_cast<int>(clamped<i64>(kCacheFloats / floats, 2, kMaxBlockTiles));
}

}  // namespace rapt::cpu
