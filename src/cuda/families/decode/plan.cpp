#include "cuda/families/decode/plan.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "cuda/plan/band.hpp"
#include "cuda/plan/scores.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda {
namespace {

using decode::Config;
using decode::Division;

constexpr int kFewQueries = 16;
constexpr int kMostRows = 16 * Config::kWarps;

// In tiles of keys.
constexpr int kJobOverhead = 2;
constexpr int kLeastShare = 2;

/// Which sequences the kernel takes.
struct Scope {
  int queries;       ///< That a job should have room for.
  int most_queries;  ///< As in `Division`.
};

/// With more than a few queries the other kernels are the faster, unless they would leave most of
/// the GPU idle. On an H100 a block's worth of rows takes this kernel twice as long, and merging
/// costs as much as 900 keys. Where Hopper's forward kernel splits the keys too, the costs of
/// their offers decide.
bool gains_by_splitting(const Problem& problem, const DeviceLimits& limits) {
  constexpr double kMergeKeys = 900;
  const i64 row_tiles = ceil_div(i64{problem.q.rows} * problem.group(), kMostRows);
  const double blocks = static_cast<double>(row_tiles) * problem.kv_heads * problem.sequences();
  const double keys = band_reach(problem, 0, mean_rows(problem, problem.k));
  return keys * 2 * blocks / limits.multiprocessors + kMergeKeys < keys;
}

/// With no heads to pack and no keys to split, the other kernels start and end items more cheaply.
bool has_only_small_jobs(const Problem& problem, const DeviceLimits& limits) {
  constexpr i64 kSmallElements = 1 << 16;
  return problem.group() == 1 && !problem.paging && problem.kv_type != Scalar::float8_e4m3 &&
         i64{problem.k.rows} * (problem.head_dim + problem.value_dim) < kSmallElements &&
         i64{problem.sequences()} * problem.heads >= limits.multiprocessors;
}

std::optional<Scope> scope_of(const Problem& problem, const DeviceLimits& limits) {
  const int rows = problem.q.rows;
  const bool lengths_vary = problem.q.packed || problem.q.has_used_lengths;
  if (problem.deterministic) {
    // Which kernel does a sequence, and in what tiles, must follow from that sequence alone.
    const int queries = std::clamp(16 / problem.group(), 1, 4);
    if (rows > queries && !lengths_vary) return {};
    return Scope{queries, rows > queries ? queries : 0};
  }

  if (has_only_small_jobs(problem, limits)) return {};
  const int mean = std::max(mean_rows(problem, problem.q), 1);
  const bool has_cache = problem.paging || problem.k.has_used_lengths;
  const bool long_keys = mean == 1 || mean_rows(problem, problem.k) >= 8 * i64{mean};
  // Every job reads all the keys that its sequence sees, most of which a band hides from it if
  // there are about as many queries.
  if (!problem.q.packed && (long_keys || !is_banded(problem)) &&
      gains_by_splitting(problem, limits)) {
    return Scope{rows, 0};
  }
  if (!long_keys && !(has_cache && problem.q.packed)) return {};
  if (problem.q.packed) {
    // One query for each sequence is likely but not certain. Any others just make more jobs.
    if (rows <= problem.sequences()) return Scope{1, 0};
    const bool even = rows % problem.sequences() == 0 && mean <= kFewQueries;
    const int queries = even ? mean : std::clamp(32 / problem.group(), 1, 8);
    return Scope{queries, rows > kFewQueries ? kFewQueries : 0};
  }
  if (rows <= kFewQueries) return Scope{rows, 0};
  if (lengths_vary) return Scope{std::clamp(32 / problem.group(), 1, 8), kFewQueries};
  return {};
}

/// Gives the warps as many of the `rows` as the registers allow, and aims at steps of 32 KB.
std::optional<Config> kernel_for(const Problem& problem, const DeviceLimits& limits, i64 rows) {
  constexpr int kIterationBytes = 32 * 1024;
  constexpr int kFragmentRegisters = 144;
  Config config{.scores = score_options(problem, kNoTiledBias),
                .head_dim = padded_columns(problem.head_dim),
                .value_dim = padded_columns(problem.value_dim),
                .row_warps = rows > 32   ? 4
                             : rows > 16 ? 2
                                         : 1,
                .crew_keys = 16,
                .fp8 = problem.kv_type == Scalar::float8_e4m3,
                .paged = problem.paging.has_value(),
                .varlen = problem.varlen()};
  config.scores.type = problem.type;
  const auto registers = [&] {
    return config.warp_columns(config.head_dim) / 4 + config.warp_columns(config.value_dim) / 2;
  };
  const auto step_bytes = [&] { return config.crews() * config.stage_bytes(); };
  while (config.column_warps < Config::kWarps &&
         (registers() > kFragmentRegisters || step_bytes() > kIterationBytes * 5 / 4)) {
    config.column_warps *= 2;
    config.row_warps = std::min(config.row_warps, Config::kWarps / config.column_warps);
  }
  if (registers() > kFragmentRegisters) return {};
  const int most_keys = option_count(problem) > 1                       ? 16
                        : registers() > 96 || option_count(problem) > 0 ? 32
                                                                        : 64;
  while (config.crew_keys < most_keys && 2 * step_bytes() <= kIterationBytes) config.crew_keys *= 2;
  // More in flight gains no bandwidth, and every other load has to queue behind it.
  config.stages = std::clamp(2 * kIterationBytes / step_bytes(), 2, 4);
  if (config.shared_bytes() > limits.shared_bytes) return {};
  return config;
}

/// The most tiles of keys that one sequence can see. Its window may start anywhere in the first.
int most_tiles(const Problem& problem, int keys) {
  const int reach = band_reach(problem, problem.q.rows + keys - 1, problem.k.rows);
  return std::max(ceil_div(reach, keys), 1);
}

i64 most_jobs(const Problem& problem, int queries) {
  const i64 sequences = problem.sequences();
  return problem.q.packed ? sequences + problem.q.rows / queries
                          : sequences * ceil_div(problem.q.rows, queries);
}

/// The longest that the line of jobs can be: see kernels/decode/shares.cuh.
struct Line {
  i64 jobs;
  int tiles;  ///< In each.

  /// Whether the jobs are best left whole. A few tiles take less time than the launch that would
  /// merge their parts, and `many` jobs of a few more come out even enough.
  [[nodiscard]] bool is_small(i64 many) const { return tiles <= (jobs >= many ? 16 : 6); }
};

/// A multiprocessor gets only its share of the bandwidth, so the fullest one sets the time.
bool fills(i64 used, i64 room) { return 10 * used >= 9 * room; }

/// A second block hides the arithmetic and the starts of the first. Where there is little of
/// either, one is faster, since it leaves half as many parts.
int blocks_per_sm(const Problem& problem, const Config& config, const Line& line, i64 members,
                  const DeviceLimits& limits) {
  constexpr int kShortShare = 64;
  const i64 teams = limits.multiprocessors / members;
  const bool is_light = config.row_warps == 1 && !config.fp8 && is_plain(config.scores);
  const bool starts_seldom =
      problem.varlen() || problem.deterministic
          ? line.jobs <= teams && line.jobs * line.tiles <= kShortShare * teams
          : line.jobs <= 4 * teams;
  const bool two_fit = config.shared_bytes() <= limits.shared_bytes_each(2);
  const bool one_will_do =
      is_light && starts_seldom && fills(teams * members, limits.multiprocessors);
  return two_fit && !one_will_do ? 2 : 1;
}

/// The teams that the GPU holds at once, or enough for a few turns if that leaves it fuller.
int teams_for(i64 members, i64 resident) {
  constexpr int kMostTurns = 4;
  int turns = 1;
  while (turns < kMostTurns && !fills(turns * resident / members * members, turns * resident)) {
    ++turns;
  }
  return static_cast<int>(std::max<i64>(turns * resident / members, 1));
}

// Three ways to divide the line. Each is given a division with `teams_for`, and may change that.

/// For lengths that only the device knows, and for jobs that do not come out even.
void divide_evenly(Division& division, const Line& line) {
  division.job_overhead = kJobOverhead;
  if (line.is_small(8 * i64{division.teams}) || division.teams == 1) {
    division.fixed_part = line.tiles;
  } else {
    division.least_share = kLeastShare;
  }
  const i64 length = line.jobs * (line.tiles + division.job_overhead);
  division.teams =
      static_cast<int>(std::min<i64>(division.teams, ceil_div(length, division.least_share)));
  if (division.fixed_part == 0) division.most_parts = division.teams;
}

/// For results that must not depend on the rest of the batch.
void divide_by_own_length(Division& division, const Line& line, int tile_keys) {
  constexpr int kLeastPartKeys = 512;
  division.fixed_part = ceil_div(kLeastPartKeys, tile_keys);
  division.most_parts =
      std::min(ceil_div(line.tiles, division.fixed_part), Division::kMostFixedParts);
  division.teams = static_cast<int>(std::min<i64>(division.teams, line.jobs * division.most_parts));
}

/// Where all jobs are alike, gives each team either whole ones or one part of one, which saves
/// starts and often the merge. Returns false if that would leave too many teams out.
bool divide_along_jobs(Division& division, const Line& line) {
  // Small jobs have a team each, and the GPU balances them as it starts the blocks.
  const bool are_small = line.is_small(2 * i64{division.teams});
  const i64 jobs_each = are_small ? 1 : ceil_div(line.jobs, division.teams);
  const i64 most_parts = are_small ? 1 : std::max<i64>(division.teams / line.jobs, 1);
  if (!are_small && !fills(ceil_div(line.jobs, jobs_each) * most_parts, division.teams)) {
    return false;
  }
  const int part = std::max(static_cast<int>(ceil_div<i64>(line.tiles, most_parts)), kLeastShare);
  const int parts = ceil_div(line.tiles, part);
  division.teams = static_cast<int>(ceil_div(line.jobs, jobs_each) * parts);
  division.least_job = parts * part;
  division.least_share = static_cast<int>(jobs_each * part);
  division.most_parts = parts;
  if (parts == 1) division.fixed_part = line.tiles;
  return true;
}

void plan_merge(DecodeChoice& choice, const Problem& problem) {
  const Division& division = choice.division;
  const int cuts = division.cuts(problem.sequences());
  const int jobs = static_cast<int>(std::min<i64>(most_jobs(problem, division.queries), cuts));
  // The order of the sums follows from the lanes, so with fixed parts they are fixed too.
  const int parts = division.fixed_part > 0 ? 8 : division.teams / jobs + 1;
  const int lanes = static_cast<int>(
      std::min(std::bit_ceil(ceil_div<u32>(parts, decode::MergeConfig::kPartsAtOnce)), 32U));
  const i64 quads = i64{division.queries} * problem.heads * choice.kernel.value_dim / 4;
  choice.merge = {.lanes = lanes};
  choice.cuts_per_warp = ceil_div(cuts, jobs);
  const i64 warps = ceil_div(quads * lanes, 32) * ceil_div(cuts, choice.cuts_per_warp);
  choice.merge_blocks = countable(ceil_div(warps * 32, decode::MergeConfig::kThreads));
}

}  // namespace

std::optional<DecodeChoice> choose_decode(const Problem& problem, const DeviceLimits& limits) {
  if (problem.training || problem.type == Scalar::float32 || problem.sequences() == 0 ||
      problem.q.rows == 0 || problem.heads == 0) {
    return {};
  }
  const auto scope = scope_of(problem, limits);
  if (!scope) return {};
  const int group = problem.group();
  auto kernel = kernel_for(problem, limits, i64{scope->queries} * group);
  if (!kernel) return {};

  // Rows that do not fit a block go to other blocks of its team if they can, which read the same
  // keys at the same time.
  Division division{.most_queries = scope->most_queries};
  const int queries = std::min(scope->queries, kernel->rows());
  division.head_tiles = ceil_div(group, kernel->rows() / queries);
  division.heads = ceil_div(group, division.head_tiles);
  division.queries = std::min(queries, problem.q.rows);
  const i64 members = i64{problem.kv_heads} * division.head_tiles;

  const Line line{most_jobs(problem, division.queries), most_tiles(problem, kernel->keys())};
  if (line.jobs * (line.tiles + kJobOverhead) > std::numeric_limits<int>::max() / 2) return {};
  const int blocks = blocks_per_sm(problem, *kernel, line, members, limits);
  division.teams = teams_for(members, i64{blocks} * limits.multiprocessors);
  // If other work holds some multiprocessors, their blocks run after all the rest. Halving long
  // shares halves that delay, and with a job for each team it cuts few more jobs.
  constexpr int kLongShare = 64;
  if (line.jobs > division.teams && line.jobs * line.tiles >= i64{kLongShare} * division.teams) {
    division.teams = teams_for(members, i64{2} * blocks * limits.multiprocessors);
  }
  if (problem.deterministic) {
    divide_by_own_length(division, line, kernel->keys());
  } else if (problem.varlen() || !divide_along_jobs(division, line)) {
    divide_evenly(division, line);
  }
  // Blocks that differ only in their query heads find each other's loads in L2. The hint has been
  // tried only on Hopper, and compilers have got it wrong: see kernels/ptx/eviction.cuh.
  const i64 tile_bytes = i64{problem.kv_heads} * kernel->crews() * kernel->stage_bytes();
  kernel->read_once = limits.architecture == 90 && division.head_tiles == 1 &&
                      line.jobs * line.tiles > limits.l2_bytes / tile_bytes;

  DecodeChoice choice{
      .kernel = *kernel, .division = division, .blocks = countable(members * division.teams)};
  if (division.most_parts > 1) plan_merge(choice, problem);
  return choice;
}

}  // namespace rapt::cuda
