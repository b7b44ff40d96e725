// The form that a problem's score options take in a kernel.
#pragma once

#include "core/problem.hpp"
#include "cuda/kernels/params.hpp"

namespace rapt::cuda {

/// Rows of q, k and v are whole pieces of 16 bytes in the kernels, padded with zeros if need be.
constexpr int padded_columns(int columns, Scalar type) {
  return round_up(columns, 16 / bytes_of(type));
}

constexpr bool is_matrix(const std::optional<BiasSpec>& bias) {
  return bias && bias->shape.rows > 1 && bias->shape.columns > 1;
}

/// Leaving the scale to the exponential needs it to keep the order of the scores, and -inf.
inline bool scales_first(const Problem& problem) {
  return problem.score.softcap != 0 || problem.has_alibi || problem.bias[0] ||
         !(problem.score.scale > 1e-20F && problem.score.scale < 1e20F);
}

/// `tiled` is the bias that goes through shared memory if it is a matrix, or -1 for none.
inline ScoreOptions score_options(const Problem& problem, int tiled) {
  ScoreOptions options{.type = problem.type,
                       .mask = problem.mask.has_value(),
                       .dropout = problem.dropout.has_value(),
                       .softcap = problem.score.softcap != 0,
                       .alibi = problem.has_alibi,
                       .scaled = scales_first(problem)};
  for (int which = 0; which < 2; ++which) {
    const auto& bias = problem.bias.at(which);
    if (!bias) continue;
    BiasAccess access = bias->shape.rows == 1 ? BiasAccess::per_key : BiasAccess::strided;
    if (which == tiled && is_matrix(bias)) access = BiasAccess::tiled;
    options.bias[which] = {access, bias->type};
  }
  return options;
}

/// The bias to tile: the first that is a matrix.
inline int first_matrix_bias(const Problem& problem) { return is_matrix(problem.bias[0]) ? 0 : 1; }

}  // namespace rapt::cuda
