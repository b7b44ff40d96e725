#include "cuda/plan/work.hpp"

#include <algorithm>
#include <limits>
#include <string>

namespace rapt::cuda {
namespace {

/// Kernels count items and tiles in 32 bits.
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
  if (problem.ragged()) {
    // Each piece may end in a partial tile. There is one for every sequence, one more for its
    // unused rows, and in a packed batch one for the rows at either end.
    const i64 pieces = sequences * (side.has_used_lengths ? 2 : 1);
    tiles = side.packed ? work.schedule.tiles + pieces + 2 : tiles + pieces - sequences;
    work.table_entries = std::max<i64>(tiles, 1);
  }
  work.items = countable(tiles * heads);
  return work;
}

/// As many heads as have `budget` bytes between them, in groups of equal size and whole `unit`s.
int heads_together(const Problem& problem, int heads, int unit, i64 bytes_per_unit, i64 budget) {
  const i64 units =
      std::max<i64>(i64{heads / unit} * (problem.ragged() ? 1 : problem.sequences()), 1);
  const i64 fitting = std::clamp<i64>(budget / std::max<i64>(bytes_per_unit, 1), 1, units);
  return static_cast<int>(ceil_div(units, ceil_div(units, fitting))) * unit;
}

/// Each group of a causal problem starts with its longest items, and blocks would stand idle while
/// those of a small last group finish. So that one gets an item for every block. Twice as many
/// would balance better still, but lose more than that in L2.
void enlarge_last_group(const Problem& problem, Grid grid, Schedule& schedule) {
  const bool causal = problem.band.left == Band::kOpen && problem.band.right != Band::kOpen;
  if (!causal || problem.ragged() || schedule.tiles == 0) return;
  const int heads = ceil_div(grid.resident, schedule.tiles);
  const int earlier = std::max(schedule.heads * schedule.sequences - heads, 0);
  schedule.last_group = earlier / schedule.together * schedule.together;
}

/// Whether a large operand is the same for all sequences but not for all heads.
bool shared_over_batch(const Problem& problem) {
  return std::ranges::any_of(problem.bias, [&](const auto& bias) {
    return bias && bias->shape.rows > 1 && bias->shape.heads > 1 && bias->shape.outer == 1 &&
           bias->shape.inner == 1 && bias->shape.elements() > (1 << 21);
  });
}

}  // namespace

int mean_rows(const Problem& problem, const Side& side) {
  return side.packed ? side.rows / std::max(problem.sequences(), 1) : side.rows;
}

bool is_banded(const Problem& problem) {
  return problem.band.left != Band::kOpen || problem.band.right != Band::kOpen;
}

bool is_one_slab(const Problem& problem, const Side& side) {
  // A sequence's bits depend on its tiles, which must then not depend on the rest of the batch.
  return !problem.deterministic && mean_rows(problem, side) <= 64;
}

TiledWork query_work(const Problem& problem, const DeviceLimits& limits, int queries, Grid grid) {
  TiledWork work = tile_side(problem, problem.q, queries, problem.heads);
  work.blocks = grid.blocks_for(work.items);
  work.claims =
      work.items > work.blocks && (problem.ragged() || problem.mask || is_banded(problem));
  work.schedule.batch_fastest = shared_over_batch(problem);
  if (is_banded(problem) || problem.mask) {
    // Half of L2 is what every multiprocessor can keep near it.
    const i64 kv_bytes = i64{mean_rows(problem, problem.k)} *
                         (problem.head_dim + problem.value_dim) * bytes_of(problem.type);
    work.schedule.together =
        heads_together(problem, problem.heads, problem.group(), kv_bytes, limits.l2_bytes / 2);
    work.schedule.last_tile_first = problem.band.right != Band::kOpen || !is_banded(problem);
    enlarge_last_group(problem, grid, work.schedule);
  }
  return work;
}

int backward_splits(const Problem& problem, int queries, int keys, int resident) {
  // The order of the sums, and with it their bits, would otherwise depend on the batch.
  if (problem.deterministic) return 1;
  constexpr int kFewestSteps = 8;  // Below this, summing the splits costs more than it gains.
  constexpr int kItemsPerBlock = 4;
  const i64 items =
      i64{problem.sequences()} * problem.kv_heads * ceil_div(mean_rows(problem, problem.k), keys);
  const i64 steps = i64{ceil_div(mean_rows(problem, problem.q), queries)} * problem.group();
  if (items == 0 || items >= i64{kItemsPerBlock} * resident) return 1;
  const i64 most = std::min(steps / kFewestSteps, i64{kItemsPerBlock} * resident / items + 1);

  // An item costs its steps and about three more. Causal ones average half the longest.
  const auto time_of = [&](i64 splits) {
    const i64 longest = ceil_div(steps, splits) + (splits > 1 ? 4 : 3);
    if (!is_banded(problem)) return ceil_div(items * splits, resident) * longest;
    return std::max(longest, ceil_div(items * splits * (longest + 4), 2 * resident));
  };
  i64 best = 1;
  for (i64 splits = 2; splits <= most; ++splits) {
    if (time_of(splits) < time_of(best) * 19 / 20) best = splits;
  }
  return static_cast<int>(best);
}

TiledWork key_work(const Problem& problem, const DeviceLimits& limits, int keys, int splits,
                   Grid grid) {
  TiledWork work = tile_side(problem, problem.k, keys, problem.kv_heads * splits);
  work.blocks = grid.blocks_for(work.items);
  work.claims = true;
  work.schedule.batch_fastest = shared_over_batch(problem);
  // Heads advance together as far as their Q, dO and fp32 dQ stay in L2. That also starts an item
  // well after the one whose part of dQ it may have to wait for.
  const i64 row_bytes =
      (problem.head_dim + problem.value_dim) * bytes_of(problem.type) + problem.head_dim * 4;
  const i64 bytes = i64{mean_rows(problem, problem.q)} * problem.group() * row_bytes;
  work.schedule.together =
      heads_together(problem, work.schedule.heads, 1, bytes / splits, limits.l2_bytes * 2 / 5);
  enlarge_last_group(problem, grid, work.schedule);
  return work;
}

TiledWork prepare_work(const Problem& problem) {
  TiledWork work = tile_side(problem, problem.q, QueryRecord::kQueries, problem.heads);
  work.blocks = static_cast<int>(std::max<i64>(work.items, 1));
  work.schedule.together = std::max(problem.heads, 1);
  return work;
}

TileNumbering number_tiles(const Problem& problem, const Side& side, int tile_rows) {
  if (side.packed) return {0, countable(i64{side.rows / tile_rows} + problem.sequences())};
  const int tiles = std::max(ceil_div(side.rows, tile_rows), 1);
  return {tiles, countable(i64{tiles} * problem.sequences())};
}

BiasGradientWork bias_gradient_work(const Problem& problem, const Shape& bias, int queries,
                                    int keys, int resident) {
  const auto sharing = [](int own, int all) { return own == 1 ? all : 1; };
  BiasGradientWork work{
      .bias = bias,
      .sharing = {sharing(bias.outer, problem.outer), sharing(bias.inner, problem.inner),
                  sharing(bias.heads, problem.heads)},
      .row_tiles = ceil_div(bias.rows, queries),
      .column_tiles = ceil_div(bias.columns, keys),
      .inner = problem.inner};

  // Chunks fill the device when the bias has few tiles. Each has at least four sharers, which
  // keeps the partial sums well under the size of the scores.
  constexpr int kItemsPerBlock = 4;
  const i64 tiles = countable(work.items());
  const i64 sharers = work.sharing.matrices();
  if (tiles == 0) return work;
  const i64 most = std::min(sharers / 4, i64{kItemsPerBlock} * resident / tiles);
  const auto time_of = [&](i64 chunks) {
    return ceil_div(tiles * chunks, resident) * (ceil_div(sharers, chunks) + 2);
  };
  for (int chunks = 2; chunks <= most; ++chunks) {
    if (time_of(chunks) < time_of(work.chunks)) work.chunks = chunks;
  }
  return work;
}

}  // namespace rapt::cuda
