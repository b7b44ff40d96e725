#include "cuda/families/decode/plan.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "cuda/plan/scores.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda::decode {
namespace {

constexpr int kFewQueries = 16;
constexpr int kMostFloat32Rows = 16;
constexpr int kFragmentRegisters = 144;

// In mainloop iterations.
constexpr int kWorkTileOverhead = 2;
constexpr int kMinPartition = 2;

/// Which sequences the kernel takes.
struct Scope {
  int queries;       ///< That a work tile should have room for.
  int most_queries;  ///< As in `StreamKSchedule`.
  int fewest_queries = 0;
  int min_split_keys = 512;  ///< In deterministic mode.
};

bool is_float32(const Problem& problem) { return problem.type == Scalar::float32; }

/// The tiles of rows, if each is as large as it can be.
double full_work_tiles(const Problem& problem) {
  const int most_rows = is_float32(problem) ? kMostFloat32Rows : 16 * Config::kFewestWarps;
  const i64 row_tiles = ceil_div(i64{problem.q.rows} * problem.group(), most_rows);
  return static_cast<double>(row_tiles) * problem.kv_heads * problem.sequences();
}

/// With more than a few queries the other kernels are faster, unless they would leave most of the
/// GPU idle. On an H100 a full tile of rows takes this kernel twice as long, and the combine kernel
/// costs as much as 900 keys. Where Hopper's forward kernel has split-KV too, the costs of their
/// offers decide.
bool gains_by_split_kv(const Problem& problem, const DeviceLimits& limits) {
  constexpr double kCombineKeys = 900;
  const double keys = band_reach(problem, 0, mean_rows(problem, problem.k));
  return keys * 2 * full_work_tiles(problem) / limits.multiprocessors + kCombineKeys < keys;
}

/// With no heads to pack and no keys to split, the other kernels' cheaper prologues win.
bool has_only_small_work_tiles(const Problem& problem, const DeviceLimits& limits) {
  constexpr i64 kSmallElements = 1 << 16;
  return problem.group() == 1 && !problem.paging && problem.kv_type != Scalar::float8_e4m3 &&
         i64{problem.k.rows} * (problem.head_dim + problem.value_dim) < kSmallElements &&
         i64{problem.sequences()} * problem.heads >= limits.multiprocessors;
}

/// The other kernels need nine launches for float32, most of them to convert it. That outweighs
/// their tensor cores if the queries are few, or the whole call is small.
bool gains_by_skipping_conversion(const Problem& problem, const DeviceLimits& limits) {
  // In keys with heads of 128.
  constexpr double kTileCost = 64;
  constexpr double kSmallCall = 256;  // For each SM.
  const double keys =
      1.0 * mean_rows(problem, problem.k) * (problem.head_dim + problem.value_dim) / 256;
  return problem.q.rows <= kFewQueries ||
         full_work_tiles(problem) * (keys + kTileCost) <= kSmallCall * limits.multiprocessors;
}

bool lengths_vary(const Problem& problem) { return problem.q.packed || problem.q.has_used_lengths; }

/// Which kernel does a sequence, and in what tiles, must follow from that sequence alone. So there
/// is one scope for single queries and the like, and one for a few more.
std::vector<Scope> deterministic_scopes(const Problem& problem) {
  constexpr int kMostElements = 1 << 16;  // Of a sequence's output. Each split has room for them.
  const int rows = problem.q.rows;
  const int first = std::clamp(16 / problem.group(), 1, 4);
  const auto second = static_cast<int>(std::min<i64>(
      kMostElements / (i64{problem.heads} * padded_columns(problem.value_dim)), kFewQueries));
  std::vector<Scope> scopes;
  const auto add = [&](Scope scope) {
    if (scope.queries < scope.fewest_queries || rows < scope.fewest_queries) return;
    if (rows > scope.queries) scope.most_queries = scope.queries;
    if (scope.most_queries == 0 || lengths_vary(problem)) scopes.push_back(scope);
  };
  add({first, 0});
  add({second, 0, first + 1, 1024});
  return scopes;
}

std::optional<Scope> scope_of(const Problem& problem, const DeviceLimits& limits) {
  const int rows = problem.q.rows;
  if (!is_float32(problem)) {
    if (has_only_small_work_tiles(problem, limits)) return {};
  } else if (!problem.q.packed && gains_by_skipping_conversion(problem, limits)) {
    return Scope{rows, 0};
  }
  const int mean = std::max(mean_rows(problem, problem.q), 1);
  const bool has_cache = problem.paging || problem.k.has_used_lengths;
  const bool long_keys = mean == 1 || mean_rows(problem, problem.k) >= 8 * i64{mean};
  // Every work tile reads all the keys that its sequence sees. With about as many queries as keys,
  // a causal mask or a window leaves it few of those.
  if (!problem.q.packed && (long_keys || !is_banded(problem)) &&
      gains_by_split_kv(problem, limits)) {
    return Scope{rows, 0};
  }
  if (!long_keys && !(has_cache && problem.q.packed)) return {};
  if (problem.q.packed) {
    // One query for each sequence is likely but not certain. More just make more work tiles.
    if (rows <= problem.sequences()) return Scope{1, 0};
    const bool even = rows % problem.sequences() == 0 && mean <= kFewQueries;
    const int queries = even ? mean : std::clamp(32 / problem.group(), 1, 8);
    return Scope{queries, rows > kFewQueries ? kFewQueries : 0};
  }
  if (rows <= kFewQueries) return Scope{rows, 0};
  if (lengths_vary(problem)) return Scope{std::clamp(32 / problem.group(), 1, 8), kFewQueries};
  return {};
}

int fragment_registers(const Config& config) {
  const int columns = config.warp_columns(config.value_dim);
  // float32 holds the output and a tile's part of it.
  if (config.float32()) return 2 * config.rows() * ceil_div(columns, 32);
  return config.warp_columns(config.head_dim) / 4 + columns / 2;
}

/// Gives a CTA as many of the `rows` as registers allow, and about 32 KB of K and V an iteration.
std::optional<Config> kernel_for(const Problem& problem, const DeviceLimits& limits, i64 rows) {
  constexpr int kIterationBytes = 32 * 1024;
  Config config{.scores = score_options(problem, kNoTiledBias),
                .head_dim = padded_columns(problem.head_dim),
                .value_dim = padded_columns(problem.value_dim),
                .row_warps = is_float32(problem) ? 1
                             : rows > 32         ? 4
                             : rows > 16         ? 2
                                                 : 1,
                .slice_keys = 16,
                .fp8 = problem.kv_type == Scalar::float8_e4m3,
                .paged = problem.paging.has_value(),
                .varlen = problem.varlen()};
  if (is_float32(problem)) {
    config.float32_rows = static_cast<int>(std::bit_ceil(std::min<u64>(rows, kMostFloat32Rows)));
  }
  const auto registers = [&] { return fragment_registers(config); };
  const auto kv_bytes = [&] { return config.slices() * config.stage_bytes(); };
  while (config.column_warps < Config::kFewestWarps &&
         (registers() > kFragmentRegisters || kv_bytes() > kIterationBytes * 5 / 4)) {
    config.column_warps *= 2;
    config.row_warps = std::min(config.row_warps, Config::kFewestWarps / config.column_warps);
  }
  if (registers() > kFragmentRegisters) return {};
  const int max_keys = option_count(problem) > 1 || config.float32()   ? 16
                       : registers() > 96 || option_count(problem) > 0 ? 32
                                                                       : 64;
  while (config.slice_keys < max_keys && 2 * kv_bytes() <= kIterationBytes) config.slice_keys *= 2;
  // More in flight gains no bandwidth, and every other load has to queue behind it.
  config.stages = std::clamp(2 * kIterationBytes / kv_bytes(), 2, 4);
  if (config.shared_bytes() > limits.shared_bytes) return {};
  return config;
}

/// Only these get kernels that share rows, since warming compiles those for every such problem.
bool may_be_latent(const Problem& problem) {
  return !is_float32(problem) && problem.head_dim > 256 && problem.value_dim <= problem.head_dim &&
         problem.kv_heads <= 4;
}

/// Turns `config` into a kernel whose values are the first columns of its keys.
std::optional<Config> sharing_rows(Config config, const Problem& problem,
                                   const DeviceLimits& limits, i64 rows) {
  config.shares_rows = 1;
  // Deterministic mode keeps the order of the sums, so that the bits are those for a copy of v.
  if (!problem.deterministic) {
    config.row_warps = rows > 16 ? 2 : 1;
    config.column_warps = Config::kFewestWarps;
    config.slice_keys = option_count(problem) > 1 ? 16 : 32;
  }
  const int bytes_in_flight = (config.warps() > Config::kFewestWarps ? 96 : 64) * 1024;
  const int kv_bytes = config.slices() * config.stage_bytes();
  config.stages = 1 + std::min(ceil_div(bytes_in_flight, kv_bytes), 5);
  while (config.shared_bytes() > limits.shared_bytes) {
    if (--config.stages < 2) return {};
  }
  return config;
}

/// The most iterations of one work tile. A window may start anywhere in its first tile of keys.
int max_iterations(const Problem& problem, int keys) {
  const int reach = band_reach(problem, problem.q.rows + keys - 1, problem.k.rows);
  return std::max(ceil_div(reach, keys), 1);
}

i64 max_work_tiles(const Problem& problem, int queries) {
  const i64 sequences = problem.sequences();
  return problem.q.packed ? sequences + problem.q.rows / queries
                          : sequences * ceil_div(problem.q.rows, queries);
}

/// An upper bound on the iterations that scheduler.cuh divides into partitions.
struct IterationSpace {
  i64 work_tiles;
  int iterations;  ///< Of each work tile.

  [[nodiscard]] i64 total(int overhead = 0) const { return work_tiles * (iterations + overhead); }
  /// Whether split-KV does not pay. A few iterations take less time than the combine kernel, and
  /// `many` work tiles of a few more balance well enough.
  [[nodiscard]] bool is_small(i64 many) const {
    return iterations <= (work_tiles >= many ? 16 : 6);
  }
};

/// An SM gets only its fraction of the bandwidth, so the fullest one sets the time.
constexpr int kIdle = 10;  ///< At most one place in this many stays empty.
bool fills(i64 used, i64 room) { return (room - used) * kIdle <= room; }

/// A second CTA keeps loads in flight during the arithmetic, prologues and epilogues of the first.
/// Where there is little of those, one is faster, since it leaves half as many splits.
int blocks_per_sm(const Problem& problem, const Config& config, const IterationSpace& space,
                  i64 head_ctas, const DeviceLimits& limits) {
  constexpr int kShortPartition = 64;
  const i64 partitions = limits.multiprocessors / head_ctas;
  const bool is_light =
      config.row_warps == 1 && config.element_bytes() == 2 && is_plain(config.scores);
  const bool few_prologues =
      problem.varlen() || problem.deterministic
          ? space.work_tiles <= partitions && space.total() <= kShortPartition * partitions
          : space.work_tiles <= 4 * partitions;
  const bool two_fit = config.warps() == Config::kFewestWarps &&
                       config.shared_bytes() <= limits.shared_bytes_each(2);
  const bool one_will_do =
      is_light && few_prologues && fills(partitions * head_ctas, limits.multiprocessors);
  return two_fit && !one_will_do ? 2 : 1;
}

// Three ways to partition the iterations. Each starts from `groups_to_fill`, and may change that.

/// For lengths that only the device knows, and for work tiles that do not divide evenly.
void divide_evenly(StreamKSchedule& schedule, const IterationSpace& space) {
  schedule.tile_overhead = kWorkTileOverhead;
  if (space.is_small(8 * i64{schedule.partitions}) || schedule.partitions == 1) {
    schedule.fixed_split = space.iterations;
  } else {
    schedule.min_partition = kMinPartition;
  }
  const i64 useful = ceil_div(space.total(kWorkTileOverhead), schedule.min_partition);
  schedule.partitions = static_cast<int>(std::min<i64>(schedule.partitions, useful));
  if (schedule.fixed_split == 0) schedule.max_splits = schedule.partitions;
}

/// For results that must not depend on the rest of the batch.
void divide_by_own_length(StreamKSchedule& schedule, const IterationSpace& space, int min_split) {
  schedule.fixed_split = min_split;
  schedule.max_splits = std::min(ceil_div(space.iterations, schedule.fixed_split), kMaxFixedSplits);
  schedule.partitions =
      static_cast<int>(std::min<i64>(schedule.partitions, space.work_tiles * schedule.max_splits));
}

/// Where all work tiles are alike, gives each partition either whole ones or one split of one,
/// which saves prologues and often the combine kernel. Returns false if too many CTAs would idle.
bool divide_by_work_tiles(StreamKSchedule& schedule, const IterationSpace& space) {
  const i64 room = schedule.partitions;
  // Small work tiles get a partition each, and the hardware balances them as it starts CTAs.
  const bool are_small = space.is_small(2 * room);
  const i64 tiles_each = are_small ? 1 : ceil_div(space.work_tiles, room);
  const i64 max_splits = are_small ? 1 : std::max<i64>(room / space.work_tiles, 1);
  if (!are_small && !fills(ceil_div(space.work_tiles, tiles_each) * max_splits, room)) return false;
  const int split_size =
      std::max(static_cast<int>(ceil_div<i64>(space.iterations, max_splits)), kMinPartition);
  const int splits = ceil_div(space.iterations, split_size);
  schedule.partitions = static_cast<int>(ceil_div(space.work_tiles, tiles_each) * splits);
  schedule.min_tile_cost = splits * split_size;
  schedule.min_partition = static_cast<int>(tiles_each * split_size);
  schedule.max_splits = splits;
  if (splits == 1) schedule.fixed_split = space.iterations;
  return true;
}

/// In a packed batch, few sequences can have `fewest_queries` unless others have none.
i64 likely_work_tiles(const Problem& problem, const StreamKSchedule& schedule) {
  if (!problem.q.packed || schedule.fewest_queries <= 1)
    return max_work_tiles(problem, schedule.queries);
  return std::max((problem.q.rows - problem.sequences()) / (schedule.fewest_queries - 1), 1);
}

void plan_combine(DecodeChoice& choice, const Problem& problem) {
  const StreamKSchedule& schedule = choice.schedule;
  const int tasks = schedule.tasks(problem.sequences());
  const int work_tiles =
      static_cast<int>(std::min<i64>(likely_work_tiles(problem, schedule), tasks));
  // The order of the sums follows from the lanes, so with fixed splits the lanes are fixed too.
  const int splits = schedule.fixed_split > 0 ? 8 : schedule.partitions / work_tiles + 1;
  const int lanes = static_cast<int>(
      std::min(std::bit_ceil(ceil_div<u32>(splits, CombineConfig::kSplitsInFlight)), 32U));
  const i64 quads = i64{schedule.queries} * problem.heads * choice.kernel.value_dim / 4;
  choice.combine = {.lanes = lanes, .float32 = is_float32(problem) ? 1 : 0};
  choice.tasks_per_warp = ceil_div(tasks, work_tiles);
  const i64 warps = ceil_div(quads * lanes, 32) * ceil_div(tasks, choice.tasks_per_warp);
  choice.combine_blocks = countable(ceil_div(warps * 32, CombineConfig::kThreads));
}

std::optional<DecodeChoice> plan_launch(const Problem& problem, const DeviceLimits& limits,
                                        const Scope& scope, bool shares_rows) {
  const int group = problem.group();
  const i64 rows = i64{scope.queries} * group;
  auto kernel = kernel_for(problem, limits, rows);
  if (kernel && shares_rows) kernel = sharing_rows(*kernel, problem, limits, rows);
  if (!kernel) return {};

  // Rows that do not fit a CTA go, if they can, to further head tiles, whose CTAs read the same
  // keys at the same time.
  StreamKSchedule schedule{.most_queries = scope.most_queries,
                           .fewest_queries = scope.fewest_queries};
  const int queries = std::min(scope.queries, kernel->rows());
  schedule.head_tiles = ceil_div(group, kernel->rows() / queries);
  schedule.heads = ceil_div(group, schedule.head_tiles);
  schedule.queries = std::min(queries, problem.q.rows);
  const i64 head_ctas = i64{problem.kv_heads} * schedule.head_tiles;  // In each partition.

  const IterationSpace space{max_work_tiles(problem, schedule.queries),
                             max_iterations(problem, kernel->keys())};
  if (space.total(kWorkTileOverhead) > std::numeric_limits<int>::max() / 2) return {};
  const int blocks = blocks_per_sm(problem, *kernel, space, head_ctas, limits);
  schedule.partitions = groups_to_fill(head_ctas, i64{blocks} * limits.multiprocessors, kIdle);
  // If other work holds some SMs, the CTAs meant for them run after all the rest. Halving long
  // partitions halves that delay, and with a work tile for each partition it adds few splits.
  constexpr int kLongPartition = 64;
  const i64 partitions = schedule.partitions;
  if (space.work_tiles > partitions && space.total() >= kLongPartition * partitions) {
    schedule.partitions =
        groups_to_fill(head_ctas, i64{2} * blocks * limits.multiprocessors, kIdle);
  }
  // A split of such wide rows is dear. This spares those that sequences of equal length would get.
  const i64 aligned = partitions / space.work_tiles * space.work_tiles;
  if (shares_rows && fills(aligned, partitions)) schedule.partitions = static_cast<int>(aligned);
  if (problem.deterministic) {
    divide_by_own_length(schedule, space, ceil_div(scope.min_split_keys, kernel->keys()));
  } else if (problem.varlen() || !divide_by_work_tiles(schedule, space)) {
    divide_evenly(schedule, space);
  }
  // CTAs that differ only in their query heads find each other's loads in L2. The hint has been
  // tried only on Hopper, and compilers have got it wrong: see kernels/ptx/cp_async.cuh.
  const i64 tile_bytes = i64{problem.kv_heads} * kernel->slices() * kernel->stage_bytes();
  kernel->read_once = limits.architecture == 90 && schedule.head_tiles == 1 &&
                      space.total() > limits.l2_bytes / tile_bytes;

  DecodeChoice choice{.kernel = *kernel,
                      .schedule = schedule,
                      .blocks = countable(head_ctas * schedule.partitions)};
  if (schedule.max_splits > 1) plan_combine(choice, problem);
  return choice;
}

}  // namespace

std::vector<DecodeChoice> choose_decode(const Problem& problem, const DeviceLimits& limits,
                                        bool shares_rows) {
  if (shares_rows && !may_be_latent(problem)) return {};
  if (problem.training || problem.sequences() == 0 || problem.q.rows == 0 || problem.heads == 0) {
    return {};
  }
  std::vector<Scope> scopes;
  if (problem.deterministic) {
    scopes = deterministic_scopes(problem);
  } else if (const auto scope = scope_of(problem, limits)) {
    scopes = {*scope};
  }
  std::vector<DecodeChoice> choices;
  for (const Scope& scope : scopes) {
    const auto choice = plan_launch(problem, limits, scope, shares_rows);
    if (!choice) break;
    choices.push_back(*choice);
  }
  return choices;
}

}  // namespace rapt::cuda::decode
