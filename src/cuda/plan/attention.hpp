// Chooses the kernels for an attention problem, and how their work is divided. All of it is a pure
// function of the problem and the device's limits.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/problem.hpp"
#include "cuda/kernels/hopper/config.hpp"
#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/portable/config.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

using ForwardKernel = std::variant<hopper::ForwardConfig, hopper::Float32ForwardConfig,
                                   hopper::WideConfig, portable::ForwardConfig>;
using BackwardKernel =
    std::variant<hopper::BackwardConfig, hopper::WideConfig, portable::BackwardConfig>;
using BiasGradientKernel = std::variant<hopper::BiasGradientConfig, portable::BiasGradientConfig>;

/// A kernel's work items: the tiles of one side, for each head.
struct TiledWork {
  Schedule schedule;  ///< Without its pointers.
  int tile_rows = 0;
  i64 table_entries = 0;  ///< The most that a ragged batch can need; 0 for any other.
  i64 items = 0;          ///< Exactly, or the most for a ragged batch.
  int blocks = 0;
  bool claims = false;  ///< Blocks take items from a counter.
};

struct ForwardChoice {
  ForwardKernel kernel;
  TiledWork work;
  int column_blocks = 1;  ///< One launch for each.
};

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
  TileNumbering query_tiles;
  TileNumbering key_tiles;
  int dq_counters = 0;  ///< For each tile of queries.
  int dq_floats = 0;    ///< Likewise; 0 if no query can meet a second tile of keys.
  std::array<std::optional<BiasGradientChoice>, 2> bias;
};

/// The kernels for inputs in a given number of planes: see kernels/tiles/planes.cuh.
struct KernelSet {
  int planes = 1;
  std::array<SplitConfig, 2> splits;  ///< For rows as wide as q, and as v.
  ForwardChoice forward;
  std::optional<BackwardChoice> backward;
};

inline constexpr IndexConfig kIndexConfig;
inline constexpr PackMaskConfig kPackMaskConfig;
inline constexpr SumPartsConfig kSumFewParts{.lanes = 1};
inline constexpr SumPartsConfig kSumManyParts{.lanes = 32};
inline constexpr std::array kCopyConfigs{CopyConfig{.element_bytes = 2},
                                         CopyConfig{.element_bytes = 4}};

struct AttentionChoice {
  KernelSet usual;
  /// For float32 inputs whose range is too wide for `usual`. The device decides which set runs.
  std::optional<KernelSet> wide_range;
  bool indexes = false;
  bool packs_mask = false;
  bool copies = false;  ///< Even contiguous tensors, since some rows are no multiple of 8 long.

  /// All that contiguous tensors need. The specs borrow from this choice.
  [[nodiscard]] std::vector<KernelSpec> kernels() const;
};

/// Throws `Error::Kind::unsupported` if no kernel can run the problem on this device.
AttentionChoice choose_attention(const Problem& problem, const DeviceLimits& limits);

std::string describe(const AttentionChoice& choice, const Problem& problem,
                     const DeviceLimits& limits);

}  // namespace rapt::cuda
