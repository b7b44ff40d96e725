#include "cuda/plan/work.hpp"

#include <algorithm>
#include <limits>
#include <string>

#include <rapt/error.hpp>

#include "cuda/kernels/hopper/config.hpp"

namespace rapt::cuda {

int countable(i64 count) {
  if (count > std::numeric_limits<int>::max() / 2) {
    throw Error(Error::Kind::unsupported, "attention: the problem has " + std::to_string(count) +
                                              " tiles, and one call takes at most 2^30");
  }
  return static_cast<int>(count);
}

TiledWork tile_side(const Problem& problem, const Side& side, int tile_rows, int heads) {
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

int heads_together(const Problem& problem, int heads, int unit, i64 bytes_per_unit, i64 budget) {
  const i64 units =
      std::max<i64>(i64{heads / unit} * (problem.varlen() ? 1 : problem.sequences()), 1);
  const i64 fitting = std::clamp<i64>(budget / std::max<i64>(bytes_per_unit, 1), 1, units);
  return static_cast<int>(ceil_div(units, ceil_div(units, fitting))) * unit;
}

void enlarge_last_group(const Problem& problem, Grid grid, Schedule& schedule) {
  if (!is_triangular(problem) || problem.varlen() || schedule.tiles == 0) return;
  const int heads = ceil_div(grid.resident, schedule.tiles);
  const int earlier = std::max(schedule.heads * schedule.sequences - heads, 0);
  schedule.last_group = earlier / schedule.together * schedule.together;
}

bool shared_over_batch(const Problem& problem) {
  return std::ranges::any_of(problem.bias, [&](const auto& bias) {
    return bias && bias->shape.rows > 1 && bias->shape.heads > 1 && bias->shape.outer == 1 &&
           bias->shape.inner == 1 && bias->shape.elements() > (1 << 21);
  });
}

int mean_rows(const Problem& problem, const Side& side) {
  return side.packed ? side.rows / std::max(problem.sequences(), 1) : side.rows;
}

bool has_few_rows(const Problem& problem, const Side& side) {
  // A sequence's bits depend on its tiles, which must then not depend on the rest of the batch.
  return !problem.deterministic && mean_rows(problem, side) <= 64;
}

void divide_among_blocks(const Problem& problem, Grid grid, TiledWork& work) {
  work.blocks = grid.blocks_for(work.work_tiles);
  // Equal work tiles need no counter while every CTA runs. But another kernel, such as a
  // collective, may occupy some SMs, and the CTAs that wait for those would double the time.
  const bool uneven = problem.varlen() || problem.mask || is_banded(problem);
  work.dynamic = work.work_tiles > i64{work.blocks} * (uneven ? 1 : 2);
}

TiledWork query_work(const Problem& problem, const DeviceLimits& limits, int queries, Grid grid,
                     bool packs_gqa) {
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

}  // namespace rapt::cuda
