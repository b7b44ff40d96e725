// The work that tangent.cpp hands to the kernel of forward mode.
#pragma once

#include "core/tangent_backend.hpp"
#include "cpu/tasks.hpp"

namespace rapt::cpu {

struct TangentCall : Call {
  const Operands& tangents;
  bool moves_scores;
};

/// A thread's memory for the tile of keys at hand.
struct TangentKeyBuffers : KeyBuffers {
  Matrix k_tangent;
  Matrix v_tangent;
  Matrix score_tangents;
  ScoreDerivatives derivatives;

  TangentKeyBuffers(Arena& arena, const Problem& problem)
      : KeyBuffers(arena, problem),
        k_tangent(arena.rows(kTile, problem.head_dim)),
        v_tangent(arena.rows(kTile, problem.value_dim)),
        score_tangents(arena.panel(kTile)),
        derivatives(arena, problem.program) {}
};

/// A thread's memory for each query tile of its block.
struct TangentTileBuffers : ForwardTileBuffers {
  Matrix q_tangent;
  Matrix out_tangent;
  float* weighted = nullptr;  ///< The sum of P times the scores' tangent.
  float* mean = nullptr;      ///< That sum over the sum of P.

  TangentTileBuffers() = default;
  TangentTileBuffers(Arena& arena, const Problem& problem)
      : ForwardTileBuffers(arena, problem),
        q_tangent(arena.panel(problem.head_dim)),
        out_tangent(arena.rows(kTile, problem.value_dim)),
        weighted(arena.floats(kTile)),
        mean(arena.floats(kTile)) {}
};

/// `scratch` holds `TangentKeyBuffers`, and `TangentTileBuffers` for each tile of the block.
template <Isa>
void run_tangent(const TangentCall& call, const Block& block, Arena scratch);

}  // namespace rapt::cpu
