// A validated attention call, as the back ends see it.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include <rapt/attention.hpp>

#include "rules/chosen_keys.hpp"
#include "rules/dropout.hpp"
#include "rules/pages.hpp"
#include "rules/score.hpp"
#include "rules/sequence.hpp"
#include "rules/sparse_mask.hpp"

namespace rapt {

/// One side of the problem: the queries, or the keys and values.
struct Side {
  int rows = 0;  ///< The total if packed (varlen), else those of each sequence.
  bool packed = false;
  bool has_used_lengths = false;  ///< `seqlens_q` or `seqlens_k` is given.
};

/// A bias, or a tensor that the score program captures.
struct BiasSpec {
  Shape shape;
  Scalar type = Scalar::float32;
  bool gradient = false;
};

/// A tensor that a caller's score function indexes.
struct TableSpec {
  Extents shape;
  Scalar type = Scalar::float32;
  bool gradient = false;
  int elements = 1;
};

/// Which word of `ScoreScalars` takes the stride of an axis of a table.
struct TableStride {
  int table;
  int axis;
  int word;
};

/// A cache whose keys and values lie in pages.
struct Paging {
  int pool = 0;  ///< Pages in the cache.
  int page_size = 1;
  int pages = 0;  ///< Entries in the table of one sequence.
};

/// Shapes, types and options: all that a plan may depend on. It holds nothing of one call.
struct Problem {
  Device device;
  Scalar type = Scalar::float32;     ///< Of q.
  Scalar kv_type = Scalar::float32;  ///< That of q, or fp8 under a 16-bit q.
  int outer = 1;  ///< The batch axes. Packed sequences count along the inner one.
  int inner = 1;
  int heads = 1;
  int kv_heads = 1;
  int head_dim = 0;
  int value_dim = 0;
  Side q;
  Side k;  ///< If paged, it is not packed and has the rows of all its table's pages.
  std::optional<Paging> paging;
  std::optional<KeyChoice> chosen;  ///< Set if each query has a list of keys.
  bool has_descale = false;         ///< Any of the three. Only with fp8 keys and values.

  Band band;
  bool has_q_offsets = false;
  ScoreScalars score;
  ScoreProgram program;
  const ScoreNode* nodes = nullptr;  ///< The program's. They live as long as the process.
  std::array<std::optional<TableSpec>, kMaxTables> tables;
  std::vector<TableStride> table_strides;
  std::array<std::optional<BiasSpec>, kMaxCaptured> captured;  ///< The program's tensors.
  std::optional<DropoutRule> dropout;
  std::optional<Shape> mask;
  bool mask_is_packed = false;
  std::optional<BlockSize> sparse_mask;  ///< Set if the packed mask is a `SparseMask`.
  std::array<std::optional<BiasSpec>, 2> bias;
  bool has_sinks = false;

  bool deterministic = false;
  bool training = false;
  bool keeps_residual = false;  ///< Apart from `saved`. Never for float32.
  bool max_scores = false;      ///< Forward returns them.

  [[nodiscard]] int sequences() const { return outer * inner; }
  /// Query heads for each key head (GQA).
  [[nodiscard]] int group() const { return heads / kv_heads; }
  [[nodiscard]] Scalar out_type() const {
    return type == Scalar::float8_e4m3 ? Scalar::bfloat16 : type;
  }
  /// Whether lengths, offsets or pages have to be read from the device.
  [[nodiscard]] bool varlen() const {
    return q.packed || k.packed || q.has_used_lengths || k.has_used_lengths || has_q_offsets ||
           paging;
  }
  [[nodiscard]] bool differentiates(int tensor) const {
    return captured.at(tensor).value_or(BiasSpec{}).gradient;
  }
  [[nodiscard]] bool differentiates_captured() const {
    return std::ranges::any_of(captured, [](const auto& spec) { return spec && spec->gradient; });
  }
  /// The extents of a tensor whose rows are those of `side`.
  [[nodiscard]] Shape shape_on(const Side& side, int head_count, int columns) const {
    return {side.packed ? 1 : outer, side.packed ? 1 : inner, head_count, side.rows, columns};
  }
};

/// The tensors of one forward call, checked against its `Problem`.
///
/// Row r of a sequence is row `q_start + r` of q, out and lse, and `k_start + r` of k and v. The
/// mask and the biases are indexed by r itself.
struct Operands {
  BatchLayout batch;
  Strided q;
  Strided k;
  Strided v;
  PageTable pages;
  Strided key_indices;  ///< By batch, key head and the rows of q. Its columns are the entries.
  std::array<Strided, 3> descale;  ///< Of q, k and v, by batch and key head. Absent means 1.
  Strided mask;                    ///< Present unless the mask is absent or packed.
  /// Has the mask's shape; `data` is set only if the caller packed it. It is the `grid` of a
  /// sparse mask.
  MaskBits mask_bits;
  std::array<Strided, 2> bias;
  std::array<Strided, kMaxCaptured> captured;  ///< By batch and head.
  ScoreScalars scalars;                        ///< The problem's, with the strides of the tables.
  std::array<const void*, kMaxTables> tables{};
  Strided sinks;  ///< By head.
  const u64* dropout_key = nullptr;

  Strided out;
  Strided lse;            ///< By batch, head and row. Any columns are its `LseTerms`.
  void* saved = nullptr;  ///< Null in inference, and in a backward pass that works from `lse`.
  Strided residual;       ///< Present with `Problem::keeps_residual`.
  Strided max_scores;     ///< By batch, head and row. Absent in backward.
};

/// The further tensors of one backward call.
struct GradientOperands {
  Strided dout;
  Strided dlse;
  Strided dq;
  Strided dk;
  Strided dv;
  std::array<Strided, 2> dbias;  ///< Present exactly where `BiasSpec::gradient` is set.
  std::array<Strided, kMaxCaptured> dcaptured;  ///< Likewise.
  Strided dsinks;
  std::array<void*, kMaxTables> dtables{};  ///< Contiguous. Set where the table has a `gradient`.
};

/// Whether `part`, of v's width, is the first columns of `whole`, of k's. Never without data.
inline bool is_first_columns(const Problem& problem, const Strided& part, const Strided& whole) {
  return part.data != nullptr && part.data == whole.data && problem.value_dim <= problem.head_dim &&
         part.outer == whole.outer && part.inner == whole.inner && part.head == whole.head &&
         part.row == whole.row && (part.column == whole.column || problem.value_dim == 1);
}

/// Whether v is a view of the first columns of k, so that a kernel can read each row once.
inline bool values_are_keys(const Problem& problem, const Operands& operands) {
  return is_first_columns(problem, operands.v, operands.k);
}

/// Whether dv is that view of dk, which then takes the sum of both gradients. Validation lets it be
/// so only with `values_are_keys`.
inline bool sums_key_gradients(const Problem& problem, const GradientOperands& gradients) {
  return problem.chosen && is_first_columns(problem, gradients.dv, gradients.dk);
}

/// Whether dS sums to 0 over each row, as it does for a plain softmax, so that a computed sum would
/// be only rounding error. Without `saved`, the call may hold only some of a row's keys.
inline bool rows_sum_to_zero(const Operands& operands, const GradientOperands& gradients) {
  return operands.saved != nullptr && !operands.sinks.present && !gradients.dlse.present;
}

/// Whether the gradient of a bias of this shape is known to be 0: it shifts whole rows of scores.
inline bool has_no_effect(const Shape& bias, const Problem& problem, const Operands& operands,
                          const GradientOperands& gradients) {
  return bias.columns == 1 && problem.program.after_bias.has_unit_derivative() &&
         rows_sum_to_zero(operands, gradients);
}

}  // namespace rapt
