// What the kernels for wide and latent heads have in common.
// Host and device both include this file.
#pragma once

#include "cuda/kernels/hopper/config.hpp"
#include "rules/chosen_keys.hpp"

namespace rapt::cuda::hopper::latent {

inline constexpr int kKeys = 64;  ///< In a tile.
inline constexpr int kWidestValue = 512;
inline constexpr int kWidestHead = kWidestValue + 64;

/// 64 rows, in panels of 64 columns.
constexpr TileShape tile_of(int columns) { return {kKeys, round_up(max(columns, 0), 64)}; }

// The parts of a `KeyTile`: see feed.cuh.
inline constexpr int kHeaderBytes = 16;
inline constexpr int kPlaceBytes = 8;

}  // namespace rapt::cuda::hopper::latent
