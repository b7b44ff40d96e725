#include "cuda/plan/decode.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "cuda/plan/scores.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda {
namespace {

using decode::Config;
using decode::Division;

constexpr int kFewQueries = 16;
constexpr int kMostRows = 16 * Config::kWarps;

/// Which sequences the kernel takes.
struct Scope {
  int queries;       ///< That a job should have room for.
  int most_queries;  ///< As in `Division`.
};

/// With more than a few queries the other kernels are the faster, unless they would leave most of
/// the GPU idle: they do not split the keys. Times are those of one multiprocessor for one key.
bool gains_by_splitting(const Problem& problem, const DeviceLimits& limits) {
  const double matrices = 1.0 * problem.sequences() * problem.kv_heads;
  const i64 row_tiles = ceil_div(i64{problem.q.rows} * problem.group(), kMostRows);
  const double split = 2.0 * matrices * static_cast<double>(row_tiles) / limits.multiprocessors;
  constexpr double kWhole = 1.25;
  return problem.k.rows >= 1024 && split < kWhole;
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

  const int mean = std::max(mean_rows(problem, problem.q), 1);
  const bool has_cache = problem.paging || problem.k.has_used_lengths;
  const bool long_keys = mean == 1 || mean_rows(problem, problem.k) >= 8 * i64{mean};
  if (!long_keys && !(has_cache && problem.q.packed)) return {};
  if (problem.q.packed) {
    // One query for each sequence is likely but not certain. Any others just make more jobs.
    if (rows <= problem.sequences()) return Scope{1, 0};
    const bool even = rows % problem.sequences() == 0 && mean <= kFewQueries;
    const int queries = even ? mean : std::clamp(32 / problem.group(), 1, 8);
    return Scope{queries, rows > kFewQueries ? kFewQueries : 0};
  }
  if (rows <= kFewQueries || gains_by_splitting(problem, limits)) return Scope{rows, 0};
  if (lengths_vary) return Scope{std::clamp(32 / problem.group(), 1, 8), kFewQueries};
  return {};
}

/// Each block on a multiprocessor also takes 1 KB for the system.
int blocks_per_sm(const Config& config, const DeviceLimits& limits) {
  return std::min((limits.shared_bytes + 1024) / (config.shared_bytes() + 1024), 2);
}

/// Gives the warps as many of the `rows` as the registers allow, and aims at steps of 32 KB.
std::optional<Config> kernel_for(const Problem& problem, const DeviceLimits& limits, i64 rows) {
  constexpr int kStepBytes = 32 * 1024;
  constexpr int kFragmentRegisters = 208;
  Config config{.scores = score_options(problem, kNoTiledBias),
                .head_dim = padded_columns(problem.head_dim),
                .value_dim = padded_columns(problem.value_dim),
                .row_warps = rows > 32   ? 4
                             : rows > 16 ? 2
                                         : 1,
                .crew_keys = 16,
                .fp8 = problem.kv_type == Scalar::float8_e4m3,
                .paged = problem.paging.has_value(),
                .ragged = problem.ragged()};
  config.scores.type = problem.type;
  const auto registers = [&] {
    return config.head_dim / 4 + config.warp_v_words() * config.per_word() / 2;
  };
  const auto step_bytes = [&] { return config.crews() * config.stage_bytes(); };
  while (config.column_warps < Config::kWarps &&
         (registers() > 144 || step_bytes() > kStepBytes * 5 / 4)) {
    config.column_warps *= 2;
    config.row_warps = std::min(config.row_warps, Config::kWarps / config.column_warps);
  }
  if (registers() > kFragmentRegisters) return {};
  const int most_keys = registers() > 144 || option_count(problem) > 2  ? 16
                        : registers() > 96 || option_count(problem) > 0 ? 32
                                                                        : 64;
  while (config.crew_keys < most_keys && 2 * step_bytes() <= kStepBytes) config.crew_keys *= 2;

  for (const int blocks : {2, 1}) {
    for (config.stages = 4; config.stages >= 2; --config.stages) {
      if (blocks_per_sm(config, limits) >= blocks) return config;
    }
  }
  return {};
}

/// The most tiles of keys that one sequence can see.
int most_tiles(const Problem& problem, int keys) {
  const i64 window = problem.band.left + problem.band.right + problem.q.rows + keys - 1;
  return std::max(ceil_div(static_cast<int>(std::min<i64>(problem.k.rows, window)), keys), 1);
}

i64 most_jobs(const Problem& problem, int queries) {
  const i64 sequences = problem.sequences();
  return problem.q.packed ? sequences + problem.q.rows / queries
                          : sequences * ceil_div(problem.q.rows, queries);
}

void plan_merge(DecodeChoice& choice, const Problem& problem) {
  const Division& division = choice.division;
  const int cuts = division.cuts(problem.sequences());
  const int jobs = static_cast<int>(std::min<i64>(most_jobs(problem, division.queries), cuts));
  // The order of the sums follows from the lanes, so with fixed parts they are fixed too.
  const int parts = division.fixed_part > 0 ? 8 : division.teams / jobs + 1;
  const int lanes = static_cast<int>(std::min(std::bit_ceil(ceil_div<u32>(parts, 6)), 32U));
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
  if (!problem.paging && problem.kv_type != Scalar::float8_e4m3) return {};
  const auto scope = scope_of(problem, limits);
  if (!scope) return {};
  const int group = problem.group();
  const auto kernel = kernel_for(problem, limits, i64{scope->queries} * group);
  if (!kernel) return {};

  // Rows that do not fit a block go to other blocks of its team if they can, which read the same
  // keys at the same time.
  Division division{.most_queries = scope->most_queries};
  const int queries = std::min(scope->queries, kernel->rows());
  division.head_tiles = ceil_div(group, kernel->rows() / queries);
  division.heads = ceil_div(group, division.head_tiles);
  division.queries = std::min(queries, problem.q.rows);
  const i64 members = i64{problem.kv_heads} * division.head_tiles;

  const int tiles = most_tiles(problem, kernel->keys());
  const i64 line = most_jobs(problem, division.queries) * (tiles + Division::kJobOverhead);
  if (line > std::numeric_limits<int>::max() / 2) return {};
  const i64 resident = i64{limits.multiprocessors} * blocks_per_sm(*kernel, limits);
  division.teams = static_cast<int>(std::clamp<i64>(resident / members, 1, line));

  // A few tiles take less time than the launch that would merge their parts.
  constexpr int kFixedPartKeys = 512;
  if (problem.deterministic) {
    division.fixed_part = ceil_div(kFixedPartKeys, kernel->keys());
    division.most_parts = std::min(ceil_div(tiles, division.fixed_part), Division::kMostFixedParts);
  } else if (tiles <= 4 || division.teams == 1) {
    division.fixed_part = tiles;
  } else {
    division.least_share = 2;
    division.teams =
        static_cast<int>(std::min<i64>(division.teams, ceil_div(line, division.least_share)));
    division.most_parts = division.teams;
  }

  DecodeChoice choice{
      .kernel = *kernel, .division = division, .blocks = countable(members * division.teams)};
  if (division.most_parts > 1) plan_merge(choice, problem);
  return choice;
}

void describe_decode(std::ostream& text, const DecodeChoice& choice) {
  const Config& kernel = choice.kernel;
  const Division& division = choice.division;
  text << "decode kernel (mma.sync, cp.async), ";
  if (choice.takes_all()) {
    text << "since the queries are few";
  } else {
    text << "for sequences of up to " << division.most_queries << " queries";
  }
  text << "\ndecode: tiles of " << division.queries << " queries x " << division.heads
       << " heads x " << kernel.keys() << " keys, " << choice.blocks << " block(s) of "
       << Config::threads() << " threads and " << kernel.shared_bytes() / 1024 << " KB";
  if (!choice.merge) return;
  text << (division.fixed_part > 0 ? "; keys are split by each sequence's own length"
                                   : "; keys are split evenly among the blocks")
       << ", then merged";
}

}  // namespace rapt::cuda
