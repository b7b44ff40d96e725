// The work that the schedulers (forward.cpp, backward.cpp) hand to the kernels.
#pragma once

#include <span>

#include "cpu/hand_off.hpp"
#include "cpu/tiles.hpp"
#include "rules/scatter_sum.hpp"

namespace rapt::cpu {

/// The instructions of the GEMMs: float32 FMA, AVX-512's dot product of bfloat16 pairs, or AMX.
enum class GemmKind : u8 { floats, pairs, amx };

/// The fastest kind in an instruction set that holds q, k and v exactly.
constexpr GemmKind gemm_kind_for(Isa isa, Scalar type) {
  if (isa < Isa::avx512_bf16 || type == Scalar::float16 || type == Scalar::float32) {
    return GemmKind::floats;
  }
  return isa == Isa::amx ? GemmKind::amx : GemmKind::pairs;
}

/// Which of a key head's GEMMs have to be in float32: see kernels/subnormals.hpp.
enum FloatGemms : u8 { kAllButScores = 1, kScores = 2, kAllGemms = kAllButScores | kScores };

/// What forward saves for one query, in place of an LSE, which would lose the sum beside a huge
/// maximum. A probability is `exp(score - maximum) * inverse_sum`.
struct SavedRow {
  float maximum;
  float inverse_sum;
  float sink_probability;
};

/// One call, as each of its tasks sees it.
struct Call {
  const Problem& problem;
  const Operands& operands;
  MaskBits mask;
  GemmKind gemm_kind = GemmKind::floats;
  /// `FloatGemms`, by sequence and key head. A pass marks them, and follows them if it `repeats`.
  u8* float_gemms = nullptr;
  bool repeats = false;
  /// Forward marks here, by `row_index`, the rows whose output accumulator overflowed.
  u8* overflowed = nullptr;
  /// If it is not 1, forward multiplies P by this, and writes only the marked rows.
  float prob_scale = 1;
  bool* fault = nullptr;  ///< Forward sets it if a visible score is `kBadScore`.

  /// Query rows in the problem, over all heads.
  static i64 row_count(const Problem& problem) {
    return problem.shape_on(problem.q, problem.heads, 1).elements();
  }
  /// `saved` holds a `SavedRow` for each query, then for 16-bit types a byte for each element of
  /// the output, unless the caller keeps those: what rounding took from it.
  static i64 saved_bytes(const Problem& problem) {
    const int residual =
        problem.type == Scalar::float32 || problem.keeps_residual ? 0 : problem.value_dim;
    return row_count(problem) * static_cast<i64>(sizeof(SavedRow) + residual);
  }

  [[nodiscard]] constexpr i64 row_index(const Sequence& sequence, int head, int row) const {
    const i64 matrix = (problem.q.packed ? 0 : i64{sequence.index} * problem.heads) + head;
    return matrix * problem.q.rows + sequence.q_start + row;
  }
  [[nodiscard]] SavedRow& saved_row(i64 index) const {
    return static_cast<SavedRow*>(operands.saved)[index];
  }
  /// Null if the call keeps none.
  [[nodiscard, gnu::always_inline]] u8* residual(const Sequence& sequence, int head,
                                                 int row) const {
    if (const Strided& kept = operands.residual; kept.present) {
      return kept.at<u8>(kept.offset(sequence.batch, head, sequence.q_start + row));
    }
    if (operands.saved == nullptr || problem.type == Scalar::float32) return nullptr;
    return static_cast<u8*>(operands.saved) + row_count(problem) * sizeof(SavedRow) +
           row_index(sequence, head, row) * problem.value_dim;
  }
};

/// With `key_indices`, a block's sequence is one query, and its keys count the slots of this list.
struct ChosenKeys {
  const int* keys = nullptr;  ///< The position of each in the caller's sequence.
  int row = 0;                ///< That of the query.
};

/// The work tile: consecutive query tiles of one key head of one sequence, and a range of its keys.
struct Block {
  const Sequence* sequence = nullptr;
  int kv_head = 0;
  int tiles = 0;  ///< At most `kMaxBlockTiles`.
  i64 first_tile = 0;
  Range keys;  ///< Begins at a multiple of `kTile`.
  /// More only in a forward pass with few queries, whose one tile then spans these key heads.
  int kv_heads = 1;
  ChosenKeys chosen{};

  /// With the keys that the causal mask and the window leave visible to any of the tiles.
  static constexpr Block of(const Sequence& sequence, int kv_head, const Tiling& tiling,
                            i64 first_tile, int tiles) {
    const Range seen = sequence.keys_of_any(tiling.rows_of(first_tile, tiles));
    const Range keys = seen.empty() ? Range{} : Range{seen.begin / kTile * kTile, seen.end};
    return {&sequence, kv_head, tiles, first_tile, keys};
  }

  /// Key tile number `index` of the sequence, as far as the block has it.
  [[nodiscard]] constexpr Range key_tile(int index) const {
    return keys.intersect({index * kTile, (index + 1) * kTile});
  }
  [[nodiscard]] constexpr Range first_key_tile() const { return key_tile(keys.begin / kTile); }
  [[nodiscard]] constexpr Range last_key_tile() const { return key_tile((keys.end - 1) / kTile); }

  /// An estimate. Loading and storing a tile of queries costs about as much as a tile of keys.
  [[nodiscard]] constexpr double cost() const {
    return (tiles + 0.5) * kv_heads * (keys.size() + double{kTile});
  }
};

/// The running row statistics of online softmax, with a lane for each query of a tile.
struct RowStats {
  float* maximum = nullptr;  ///< The running row maximum, or a little less: rescaling is lazy.
  float* sum = nullptr;
  float* rounded_sum = nullptr;  ///< The sum of P as rounded for P V. 0 if that GEMM is in float32.
  float* max_score = nullptr;    ///< The exact row maximum.

  RowStats() = default;
  RowStats(Arena& arena, int queries)
      : maximum(arena.floats(queries)),
        sum(arena.floats(queries)),
        rounded_sum(arena.floats(queries)),
        max_score(arena.floats(queries)) {}
};

/// The unnormalised result of one query tile over some of its keys.
struct Partial {
  RowStats stats;
  Matrix out;  ///< A row for each query.

  Partial(RowStats stats, Matrix out) : stats(stats), out(out) {}
  Partial(Arena& arena, const Problem& problem, int queries)
      : stats(arena, queries), out(arena.rows(queries, problem.value_dim)) {}
};

/// A thread's memory for the tile of keys at hand.
struct KeyBuffers {
  Matrix k;
  float* v;
  Matrix scores;
  Matrix other_scores;  ///< For work on two query tiles at once.
  Matrix staging;       ///< For rows on their way to or from a panel.

  KeyBuffers(Arena& arena, const Problem& problem)
      : k(arena.rows(kTile, problem.head_dim)),
        v(arena.rows_or_panel(problem.value_dim)),
        scores(arena.panel(kTile)),
        other_scores(arena.panel(kTile)),
        staging(arena.rows(kTile, max(problem.head_dim, problem.value_dim))) {}
};

/// A thread's memory for each query tile of its block.
struct ForwardTileBuffers {
  Matrix q;
  float* out = nullptr;
  RowStats stats;

  ForwardTileBuffers() = default;
  ForwardTileBuffers(Arena& arena, const Problem& problem)
      : q(arena.panel(problem.head_dim)),
        out(arena.rows_or_panel(problem.value_dim)),
        stats(arena, kTile) {}
};

/// For split-KV, the block has one tile and some of its keys, and the result goes to `partial`.
struct ForwardTask {
  Block block;
  const Partial* partial = nullptr;
};

/// Runs tasks in order, fetching the operands of each during the one before. `scratch` holds
/// `KeyBuffers`, and `ForwardTileBuffers` for each tile of a block.
template <Isa>
void run_forward(const Call& call, const ForwardTask* tasks, i64 count, Arena scratch);

/// Combines the splits of the one tile of `block` into the first, and writes it out.
template <Isa>
void combine_forward(const Call& call, const Block& block, std::span<const Partial> partials);

/// The derivatives of a score program at each score of a tile.
struct ScoreDerivatives {
  std::array<Matrix, 2> by_score;  ///< Of the functions before and after the biases.
  std::array<Matrix, kMaxCaptured> by_captured;
  std::array<Matrix, kMaxLookups> by_lookup;
  std::array<Matrix, kMaxLookups> elements;  ///< The int32 that each lookup reads at.

  ScoreDerivatives(Arena& arena, const ScoreProgram& program) {
    for (int i = 0; i < program.lookup_count; ++i) {
      by_lookup[i] = arena.panel(kTile);
      elements[i] = arena.panel(kTile);
    }
    for (Matrix& each : by_score) each = arena.panel(kTile);
    for (Matrix& each : by_captured) each = arena.panel(kTile);
  }
};

struct BackwardKeyBuffers : KeyBuffers {
  float* k_across;  ///< K as packed for dS K. See tile_gemms.hpp for "across".
  Matrix dscores;
  Matrix spare;  ///< For a rounded or transposed copy of P or dS.
  ScoreDerivatives derivatives;

  BackwardKeyBuffers(Arena& arena, const Problem& problem)
      : KeyBuffers(arena, problem),
        k_across(arena.rows_or_panel(problem.head_dim)),
        dscores(arena.panel(kTile)),
        spare(arena.panel(kTile)),
        derivatives(arena, problem.program) {}
};

struct BackwardTileBuffers {
  Matrix q;
  Matrix dout;
  float* dq = nullptr;
  Matrix q_rows;  ///< With a row for each query, where `q` has a lane.
  Matrix dout_rows;
  float* maximum = nullptr;
  float* inverse_sum = nullptr;
  float* delta = nullptr;  ///< dout . out - dlse

  BackwardTileBuffers() = default;
  BackwardTileBuffers(Arena& arena, const Problem& problem)
      : q(arena.panel(problem.head_dim)),
        dout(arena.panel(problem.value_dim)),
        dq(arena.rows_or_panel(problem.head_dim)),
        q_rows(arena.rows(kTile, problem.head_dim)),
        dout_rows(arena.rows(kTile, problem.value_dim)),
        maximum(arena.floats(kTile)),
        inverse_sum(arena.floats(kTile)),
        delta(arena.floats(kTile)) {}
};

/// The float32 sums of dk and dv over the queries, for one tile of keys.
struct KeyGradients {
  Matrix dk;
  Matrix dv;

  KeyGradients(Arena& arena, const Problem& problem)
      : dk(arena.rows(kTile, problem.head_dim)), dv(arena.rows(kTile, problem.value_dim)) {}
};

struct BackwardCall : Call {
  const GradientOperands& gradients;
  float* sink_terms = nullptr;  ///< Each query's part of dsinks, by `row_index`.
  std::array<float*, kMaxCaptured> captured_terms{};  ///< Likewise, but added to.
  std::array<ScatterSum, kMaxTables> table_sums{};
};

/// Float32 sums of the two biases' gradients. Those that are not wanted are absent.
using BiasSums = std::array<Strided, 2>;

/// Computes all gradients of a block. A key head's blocks add to its `KeyGradients` in order.
struct BackwardTask {
  Block block;
  bool first = false;  ///< Of its key head: it has all the keys, and clears their sums.
  bool last = false;   ///< It has all the keys too, and writes out dk and dv.
  const BiasSums* dbias = nullptr;
  // Only where the blocks of a key head run on several threads:
  float* shared_sums = nullptr;
  HandOff* hand_off = nullptr;
};

/// Runs tasks in order, as `run_forward` does. `scratch` holds `BackwardKeyBuffers`, and
/// `BackwardTileBuffers` for each tile of a block. `own_sums` holds `KeyGradients` for each key
/// tile, or for one if the only block is both first and last.
template <Isa>
void run_backward(const BackwardCall& call, const BackwardTask* tasks, i64 count, Arena scratch,
                  float* own_sums);

/// How many query tiles of `floats` each make a block that stays in or near a core's second-level
/// cache. Even where that cache is smaller, packing each tile of keys less often pays.
constexpr int tiles_in_cache(i64 floats) {
  constexpr i64 kCacheFloats = 768 * 1024 / 4;
  return static_cast<int>(clamp<i64>(kCacheFloats / floats, 2, kMaxBlockTiles));
}

}  // namespace rapt::cpu
