// The form that a problem's score options take in a kernel.
#pragma once

#include "core/problem.hpp"
#include "cuda/kernels/params.hpp"
#include "rules/score_facts.hpp"

namespace rapt::cuda {

/// The kernels take rows in chunks of 8 elements, padded with zeros if need be.
constexpr int padded_columns(int columns) { return round_up(columns, 8); }

/// In memory a row is also a multiple of 16 bytes, which for fp8 is more.
constexpr int stored_columns(int columns, Scalar type) {
  return round_up(padded_columns(columns), 16 / bytes_of(type));
}

inline int widest_head(const Problem& problem) {
  return padded_columns(max(problem.head_dim, problem.value_dim));
}

constexpr bool is_matrix(const std::optional<BiasSpec>& bias) {
  return bias && bias->shape.rows > 1 && bias->shape.columns > 1;
}

/// Folding the scale into the exponential is valid only if nothing is done to the scaled scores,
/// and if it keeps their order and -inf. In float32 it would also cost accuracy.
inline bool scales_first(const Problem& problem) {
  return problem.type == Scalar::float32 || !problem.program.is_identity() || problem.bias[0] ||
         !(problem.score.scale > 1e-20F && problem.score.scale < 1e20F);
}

inline MaskKind mask_kind(const Problem& problem) {
  return problem.sparse_mask ? kSparseMask : problem.mask ? kMaskBits : kNoMask;
}

inline constexpr int kNoTiledBias = -1;

/// `tiled` is the bias that goes through shared memory, if it is a matrix.
inline ScoreOptions score_options(const Problem& problem, int tiled) {
  ScoreOptions options{.type = problem.type,
                       .mask = mask_kind(problem),
                       .dropout = problem.dropout.has_value(),
                       .scaled = scales_first(problem),
                       .max_scores = problem.max_scores,
                       .program = problem.program};
  for (int which = 0; which < 2; ++which) {
    const auto& bias = problem.bias.at(which);
    if (!bias) continue;
    BiasAccess access = bias->shape.rows == 1 ? BiasAccess::per_key : BiasAccess::strided;
    if (which == tiled && is_matrix(bias)) access = BiasAccess::tiled;
    options.bias[which] = {access, bias->type};
  }
  return options;
}

/// Whether the scores are q . k and no more.
inline bool is_plain(const ScoreOptions& scores) {
  return !scores.mask && !scores.dropout && scores.program.is_identity() &&
         scores.bias[0].access == BiasAccess::none;
}

/// Whether the program reads a key's position. Scores then tend to rise towards the diagonal.
inline bool reads_keys(const Problem& problem) {
  const ScoreFunction& function = problem.program.after_bias;
  if (function.is_identity()) return false;
  return function.reads_distance ||
         std::any_of(problem.nodes + function.first, problem.nodes + function.value + 1,
                     [](const ScoreNode& node) { return node.op == ScoreOp::key; });
}

/// How many loads the program makes for each score. Only registers can hide their latency.
inline int gathers_for_scores(const Problem& problem) {
  const int value = problem.program.after_bias.value;
  if (!problem.program.is_custom || value == ScoreNode::kNone) return 0;
  return ScoreAnalysis(problem.nodes, value + 1)[value].gathers;
}

/// Of the options that take registers in the inner loop.
inline int option_count(const Problem& problem) {
  return int{problem.mask.has_value()} + int{problem.dropout.has_value()} +
         problem.program.function_count() + int{problem.bias[0].has_value()} +
         int{problem.bias[1].has_value()};
}

/// The bias to tile: the first that is a matrix.
inline int first_matrix_bias(const Problem& problem) { return is_matrix(problem.bias[0]) ? 0 : 1; }

}  // namespace rapt::cuda
