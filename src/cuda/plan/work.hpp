// Divides a problem into work tiles, and orders them for the tile scheduler.
#pragma once

#include <algorithm>
#include <limits>
#include <ostream>

#include <rapt/error.hpp>

#include "core/problem.hpp"
#include "cuda/kernels/hopper/config.hpp"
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
inline int mean_rows(const Problem& problem, const Side& side) {
  return side.packed ? side.rows / std::max(problem.sequences(), 1) : side.rows;
}

/// Whether tile sizes may assume that sequences have at most 64 rows on this side.
inline bool has_few_rows(const Problem& problem, const Side& side) {
  // A sequence's bits depend on its tiles, which must then not depend on the rest of the batch.
  return !problem.deterministic && mean_rows(problem, side) <= 64;
}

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
inline int countable(i64 count) {
  if (count > std::numeric_limits<int>::max() / 2) {
    throw Error(Error::Kind::unsupported, "attention: the problem has " + std::to_string(count) +
                                              " tiles, and one call takes at most 2^30");
  }
  return static_cast<int>(count);
}

/// The work tiles of one side, with no order and no CTAs yet.
inline TiledWork tile_side(const Problem& problem, const Side& side, int tile_rows, int heads) {
  TiledWork work{.schedule = {.sequences = problem.sequences(),
                              .inner = std::max(problem.inner, 1),
                              .heads = heads,
                              .tiles = ceil_div(side.rows, tile_rows)},
                 .tile_rows = tile_rows};
  const i64 sequences = problem.sequences();
  i64 tiles = work.schedule.tiles * sequences;
  if (problem.varlen()) {
    // Each run of rows may end in a partial tile. There is a run for every sequence, one more for
    // its unused rows, and in a packed batch one for the rows at either end.
    const i64 runs = sequences * (side.has_used_lengths ? 2 : 1);
    tiles = side.packed ? work.schedule.tiles + runs + 2 : tiles + runs - sequences;
    work.table_entries = std::max<i64>(tiles, 1);
  }
  work.work_tiles = countable(tiles * heads);
  return work;
}

/// For `Schedule::together`: as many heads as fit `budget` bytes of L2, in groups of equal size
/// that are multiples of `unit`.
inline int heads_together(const Problem& problem, int heads, int unit, i64 bytes_per_unit,
                          i64 budget) {
  const i64 units =
      std::max<i64>(i64{heads / unit} * (problem.varlen() ? 1 : problem.sequences()), 1);
  const i64 fitting = std::clamp<i64>(budget / std::max<i64>(bytes_per_unit, 1), 1, units);
  return static_cast<int>(ceil_div(units, ceil_div(units, fitting))) * unit;
}

/// Each group of heads of a causal problem starts with its longest work tiles, and CTAs would idle
/// while those of a small last group finish. So the last group gets a work tile for every CTA.
/// Twice as many would balance better still, but lose more than that in L2.
inline void enlarge_last_group(const Problem& problem, Grid grid, Schedule& schedule) {
  if (!is_triangular(problem) || problem.varlen() || schedule.tiles == 0) return;
  const int heads = ceil_div(grid.resident, schedule.tiles);
  const int earlier = std::max(schedule.heads * schedule.sequences - heads, 0);
  schedule.last_group = earlier / schedule.together * schedule.together;
}

/// Whether a large bias is the same for all sequences but not for all heads.
inline bool shared_over_batch(const Problem& problem) {
  return std::ranges::any_of(problem.bias, [&](const auto& bias) {
    return bias && bias->shape.rows > 1 && bias->shape.heads > 1 && bias->shape.outer == 1 &&
           bias->shape.inner == 1 && bias->shape.elements() > (1 << 21);
  });
}

/// Sets `blocks` and `dynamic`, for tiles of queries.
inline void divide_among_blocks(const Problem& problem, Grid grid, TiledWork& work) {
  work.blocks = grid.blocks_for(work.work_tiles);
  // Equal work tiles need no counter while every CTA runs. But another kernel, such as a
  // collective, may occupy some SMs, and the CTAs that wait for those would double the time.
  const bool uneven = problem.varlen() || problem.mask || is_banded(problem);
  work.dynamic = work.work_tiles > i64{work.blocks} * (uneven ? 1 : 2);
}

/// With `packs_gqa`, a work tile takes Q tiles of 64 rows from all query heads of one KV head.
inline TiledWork query_work(const Problem& problem, const DeviceLimits& limits, int queries,
                            Grid grid, bool packs_gqa = false) {
  const int packed_heads = packs_gqa && !problem.varlen() ? problem.group() : 1;
  TiledWork work = tile_side(problem, problem.q, queries, problem.heads / packed_heads);
  if (packed_heads > 1) {
    const i64 rows = round_up(i64{problem.q.rows}, hopper::kWarpgroupRows) * packed_heads;
    work.schedule.tiles = countable(ceil_div(rows, queries));
    work.work_tiles = countable(i64{work.schedule.tiles} * problem.kv_heads * problem.sequences());
  }
  divide_among_blocks(problem, grid, work);
  work.schedule.batch_fastest = shared_over_batch(problem);
  if (!is_banded(problem) && !problem.mask) return work;
  // Concurrent work tiles then share the most keys, and only the end needs balancing.
  const bool goes_head_by_head = packs_gqa && !problem.varlen();
  if (!goes_head_by_head) {
    // An SM has only half of L2 near it, and Q and O pass through too.
    const i64 kv_bytes = i64{mean_rows(problem, problem.k)} *
                         (problem.head_dim + problem.value_dim) * bytes_of(problem.type);
    work.schedule.together =
        heads_together(problem, problem.heads, problem.group(), kv_bytes, limits.l2_bytes / 4);
  }
  work.schedule.last_tile_first = problem.band.right != Band::kOpen || !is_banded(problem);
  enlarge_last_group(problem, grid, work.schedule);
  return work;
}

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
