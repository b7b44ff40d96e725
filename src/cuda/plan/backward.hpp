// Chooses the kernels of the backward pass, and divides their work.
#pragma once

#include <array>
#include <iosfwd>
#include <optional>
#include <variant>
#include <vector>

#include "cuda/families/hopper/backward/config.hpp"
#include "cuda/kernels/passes/config.hpp"
#include "cuda/families/portable/config.hpp"
#include "cuda/plan/work.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

using BackwardKernel =
    std::variant<hopper::BackwardConfig, hopper::WideConfig, portable::BackwardConfig>;
using BiasGradientKernel = std::variant<BiasKernelConfig<hopper::BiasGradientConfig>,
                                        BiasKernelConfig<portable::BiasGradientConfig>>;

inline constexpr SumPartsConfig kSumFewParts{.lanes = 1};
inline constexpr SumPartsConfig kSumManyParts{.lanes = 32};

struct BiasGradientChoice {
  BiasGradientKernel kernel;
  BiasGradientWork work;  ///< Without its pointers and its target.
  int parts = 1;          ///< Partial sums of each element.
  int blocks = 0;
};

struct BackwardChoice {
  BackwardKernel kernel;                    ///< Makes dK, and dV and dQ unless those below do.
  std::optional<BackwardKernel> dv_kernel;  ///< With the same work.
  TiledWork work;
  int column_blocks = 1;
  int splits = 1;
  std::optional<hopper::WideConfig> dq_kernel;
  TiledWork dq_work;

  PrepareConfig prepare;
  TiledWork prepare_work;
  LateTiles late_tiles;
  TileNumbering query_tiles;
  TileNumbering key_tiles;
  bool terms = false;   ///< Whether each tile of queries has `QueryTerms`.
  int dq_counters = 0;  ///< For each tile of queries.
  int dq_floats = 0;    ///< Likewise; 0 if no query can meet a second tile of keys.
  std::array<std::optional<BiasGradientChoice>, 2> bias;
  /// Its parts are those of each sequence and head. `kSumManyParts` adds them up whatever their
  /// number, so that the order of a sequence's sum does not depend on the batch.
  std::optional<BiasGradientChoice> alibi;

  [[nodiscard]] bool has_bias_kernel() const { return bias[0] || bias[1] || alibi; }
};

BackwardChoice choose_backward(const Problem& problem, const DeviceLimits& limits, int planes);

/// The specs borrow from the choice.
void list_kernels(const BackwardChoice& backward, std::vector<KernelSpec>& specs);

void describe_backward(std::ostream& text, const BackwardChoice& backward, const Problem& problem);

}  // namespace rapt::cuda
