// Chooses the kernels for an attention problem, and how their work is divided. All of it is a pure
// function of the problem and the device's limits.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/problem.hpp"
#include "cuda/kernels/hopper/config.hpp"
#include "cuda/kernels/passes/config.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

/// A persistent kernel over the tiles of one side.
struct TiledWork {
  Schedule schedule;  ///< Without its pointers.
  int tile_rows = 0;
  i64 table_entries = 0;  ///< The most that a ragged batch can need; 0 for any other.
  i64 items = 0;          ///< Exactly, or the most for a ragged batch.
  int blocks = 0;
  bool claims = false;  ///< Items differ in length, so blocks take them as they become free.
};

struct ForwardChoice {
  hopper::ForwardConfig config;
  TiledWork work;
};

struct BiasGradientChoice {
  hopper::BiasGradientConfig config;
  BiasGradientWork work;  ///< Without its pointers and its target.
  int parts = 1;          ///< Partial sums of each element.
  int blocks = 0;
};

struct BackwardChoice {
  hopper::BackwardConfig config;
  std::optional<hopper::BackwardConfig> dv_config;  ///< If `config` does not make dV.
  TiledWork work;
  int splits = 1;
  PrepareConfig prepare;
  TiledWork prepare_work;
  TileNumbering query_tiles;
  TileNumbering key_tiles;
  bool sums_dq = true;  ///< False if no query can meet a second tile of keys.
  std::array<std::optional<BiasGradientChoice>, 2> bias;
};

inline constexpr IndexConfig kIndexConfig;
inline constexpr PackMaskConfig kPackMaskConfig;
inline constexpr SumPartsConfig kSumFewParts{.lanes = 1};
inline constexpr SumPartsConfig kSumManyParts{.lanes = 32};
inline constexpr std::array kCopyConfigs{CopyConfig{.element_bytes = 2},
                                         CopyConfig{.element_bytes = 4}};

struct AttentionChoice {
  ForwardChoice forward;
  std::optional<BackwardChoice> backward;
  bool indexes = false;
  bool packs_mask = false;
  bool pads = false;  ///< Some rows are no multiple of 16 bytes, so copies are certain.

  /// All that contiguous tensors need. The specs borrow from this choice.
  [[nodiscard]] std::vector<KernelSpec> kernels() const;
};

/// Throws `Error::Kind::unsupported` if no kernel can run the problem on this device.
AttentionChoice choose_attention(const Problem& problem, const DeviceLimits& limits);

std::string describe(const AttentionChoice& choice, const Problem& problem,
                     const DeviceLimits& limits);

}  // namespace rapt::cuda
