// Divides a problem into work tiles, and orders them for the tile scheduler.
#pragma once

#include <ostream>
#include <string>

#include <rapt/error.hpp>

#include "core/problem.hpp"
#include "cuda/kernels/params.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt::cuda {

/// How many rows of the other side, which has `most`, the band lets `rows` adjacent rows see.
inline int band_reach(const Problem& problem, int rows, int most) {
  return static_cast<int>(min<i64>(problem.band.left + problem.band.right + rows, most));
}

/// Whether the problem is causal or windowed, so that tiles differ in their work.
inline bool is_banded(const Problem& problem) {
  return problem.band.left != Band::kOpen || problem.band.right != Band::kOpen;
}

/// Whether the band is bounded only on the right, so that the visible scores form a triangle.
inline bool is_triangular(const Problem& problem) {
  return problem.band.left == Band::kOpen && problem.band.right != Band::kOpen;
}

/// A kernel's work tiles: the tiles of the queries, or of the keys, for each head.
struct TiledWork {
  Schedule schedule;  ///< Without its pointers.
  int tile_rows = 0;
  int fewest_rows = 0;    ///< A varlen sequence with fewer is left to another kernel.
  i64 table_entries = 0;  ///< The most that a varlen batch can need; 0 for any other.
  i64 work_tiles = 0;     ///< For a varlen batch, an upper bound.
  int blocks = 0;
  bool dynamic = false;  ///< CTAs take work tiles from an atomic counter.

  /// Whether index_sequences has to build its table or clear its counter.
  [[nodiscard]] bool is_indexed() const { return dynamic || table_entries > 0; }
};

/// The rows of an average sequence, which is all that the host knows of a varlen batch.
int mean_rows(const Problem& problem, const Side& side);

/// Whether tile sizes may assume that sequences have at most 64 rows on this side.
bool has_few_rows(const Problem& problem, const Side& side);

struct Grid {
  int resident;     ///< The CTAs that the device runs at once.
  bool persistent;  ///< Only those are launched. Otherwise each work tile has a CTA.

  [[nodiscard]] int blocks_for(i64 count) const {
    return static_cast<int>(persistent ? min<i64>(count, resident) : count);
  }
};

/// How many groups of `size` CTAs to launch: those of the fewest waves that leave at most one place
/// in `idle` empty.
inline int groups_to_fill(i64 size, i64 resident, int idle) {
  constexpr int kMaxWaves = 4;
  i64 room = resident;
  while (room < kMaxWaves * resident && room % size * idle > room) room += resident;
  return static_cast<int>(max<i64>(room / size, 1));
}

/// Kernels count tiles in 32 bits. Throws if `count` is too many for that.
int countable(i64 count);

/// The work tiles of one side, with no order and no CTAs yet.
TiledWork tile_side(const Problem& problem, const Side& side, int tile_rows, int heads);

/// For `Schedule::together`: as many heads as fit `budget` bytes of L2, in groups of equal size
/// that are multiples of `unit`.
int heads_together(const Problem& problem, int heads, int unit, i64 bytes_per_unit, i64 budget);

/// Each group of heads of a causal problem starts with its longest work tiles, and CTAs would idle
/// while those of a small last group finish. So the last group gets a work tile for every CTA.
/// Twice as many would balance better still, but lose more than that in L2.
void enlarge_last_group(const Problem& problem, Grid grid, Schedule& schedule);

/// Whether a large bias is the same for all sequences but not for all heads.
bool shared_over_batch(const Problem& problem);

/// Sets `blocks` and `dynamic`, for tiles of queries.
void divide_among_blocks(const Problem& problem, Grid grid, TiledWork& work);

/// With `packs_gqa`, a work tile takes Q tiles of 64 rows from all query heads of one KV head.
TiledWork query_work(const Problem& problem, const DeviceLimits& limits, int queries, Grid grid,
                     bool packs_gqa = false);

/// A kernel with warp-specialised `groups` is persistent. Any other has a CTA for each work tile,
/// and is assumed to use 255 registers in each thread.
template <class Config>
Grid grid_of(const Config& config, const DeviceLimits& limits) {
  if (config.shared_bytes() > limits.shared_bytes) {
    throw Error(Error::Kind::unsupported,
                "attention: this problem needs " + std::to_string(config.shared_bytes()) +
                    " bytes of shared memory for each block, and the GPU has " +
                    std::to_string(limits.shared_bytes));
  }
  if constexpr (requires { config.groups; }) {
    return {limits.multiprocessors * config.groups.blocks_per_sm(), true};
  } else {
    const int fit = limits.shared_bytes / config.shared_bytes();
    return {limits.multiprocessors * clamp(fit, 1, 256 / config.threads()), false};
  }
}

template <class Config>
void describe_kernel(std::ostream& text, const char* name, const Config& config, i64 blocks) {
  text << "\n"
       << name << ": tiles of " << config.queries() << " queries x " << config.keys() << " keys, "
       << blocks << " CTA(s) of " << config.threads() << " threads and "
       << config.shared_bytes() / 1024 << " KB";
}

}  // namespace rapt::cuda
