// These kernels wait for memory more than for arithmetic, so a few tile sizes serve all lengths.
// Nothing overlaps within a CTA, so an SM gets as many as its registers allow.

#include "cuda/families/short/plan.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "cuda/plan/hopper_tiles.hpp"
#include "cuda/plan/static_schedule.hpp"

namespace rapt::cuda::short_keys {
namespace {

/// 208 is the most for which backward has the registers.
constexpr std::array kTileKeys{32, 64, 96, 128, 160, 208, 256};
/// With mma.sync the tiles that are no multiples of 32 suit only some problems.
constexpr std::array kPortableTileKeys{32, 64, 96, 128, 160, 224};
constexpr std::array kFinePortableTileKeys{32, 64, 80, 96, 128, 160, 208};
constexpr int kWidestHead = 256;
constexpr int kWidestPortableHead = 128;
constexpr int kMaxRegisters = 255;

bool has_rows(const std::optional<BiasSpec>& bias) { return bias && bias->shape.rows > 1; }

/// Work tiles run through the heads, then the inner batch axis, then the outer. After this many of
/// them a bias is back at its first matrix.
i64 period_of(const Problem& problem, const Shape& bias) {
  if (bias.outer > 1) return i64{problem.sequences()} * problem.heads;
  if (bias.inner > 1) return i64{problem.inner} * problem.heads;
  return bias.heads;
}

/// With a multiple of this many CTAs, each of them meets one matrix of each resident bias.
i64 bias_period(const Problem& problem) {
  i64 period = 1;
  for (const auto& bias : problem.bias) {
    if (has_rows(bias)) period = std::max(period, period_of(problem, bias->shape));
  }
  return period;
}

/// Whether CTAs can hold every bias that has rows in registers.
bool can_keep_biases(const Problem& problem, const DeviceLimits& limits) {
  // A CTA reads its matrix slowly. That has to be rare, unless the call is too small to matter.
  constexpr int kMinReuse = 8;
  const i64 work_tiles = i64{problem.sequences()} * problem.heads;
  return !problem.varlen() && problem.q.rows <= kWarpgroupRows && problem.group() == 1 &&
         problem.program.before_bias.is_identity() &&
         (work_tiles >= kMinReuse * bias_period(problem) ||
          work_tiles <= 2 * limits.multiprocessors);
}

/// How to sum the gradients of biases with these shapes. Empty if the kernel cannot.
std::optional<BiasSums> bias_sums_for(const Tiling& tiling, const Problem& problem,
                                      const std::vector<Shape>& gradients) {
  if (gradients.empty()) return BiasSums::none;
  // The matrices that the CTAs leave must be, in order, partial sums of the whole gradient.
  const auto follows_ctas = [&](const Shape& bias) {
    return bias.rows > 1 && bias.columns > 1 && bias.matrices() == period_of(problem, bias);
  };
  if (tiling.has_resident_bias() && std::ranges::all_of(gradients, follows_ctas)) {
    return BiasSums::in_registers;
  }
  if (tiling.portable) return {};  // Few of these GPUs add more than one float at a time in L2.
  // The sums are whole matrices in fp32, so they have to be far fewer than those of the scores.
  constexpr int kMinReuse = 4;
  const Shape& bias = gradients.front();
  const bool shared = kMinReuse * bias.matrices() <= i64{problem.sequences()} * problem.heads;
  if (gradients.size() > 1 || problem.varlen() || !shared || bias.columns == 1 ||
      bias.elements() > kMaxRows) {
    return {};
  }
  return BiasSums::in_l2;
}

/// The keys that a tile should hold. Of a packed batch only the mean is known.
int typical_keys(const Problem& problem) {
  if (!problem.k.packed) return problem.k.rows;
  const int mean = mean_rows(problem, problem.k);
  // Every sequence pays for the whole tile, so beyond these lengths the other kernels are faster.
  constexpr int kLongestMean = 80;
  return mean > kLongestMean ? kMaxRows : std::min({problem.k.rows, mean * 3 / 2, 128});
}

std::span<const int> tile_sizes(const Problem& problem, bool portable) {
  if (!portable) return kTileKeys;
  const bool fine = !problem.varlen() && !problem.mask && !problem.dropout &&
                    round_up(widest_head(problem), 32) % 64 == 0;
  return fine ? std::span<const int>(kFinePortableTileKeys) : kPortableTileKeys;
}

/// The registers that the options need, on top of the fragments.
int option_registers(const Tiling& tiling) {
  const ScoreOptions& scores = tiling.scores;
  const int keys = tiling.own_keys();
  int registers = tiling.has_resident_bias() ? keys / 2 : 0;
  if (scores.mask) registers += 4 + keys / 32;
  if (scores.dropout) registers += 8 + keys / 32;
  if (scores.tiled_bias().access == BiasAccess::tiled) registers += 6;
  if (!scores.program.is_identity()) registers += 8;
  for (const BiasOption& bias : scores.bias) {
    if (bias.access == BiasAccess::per_key) registers += 4 + keys / 32;
  }
  return registers;
}

int registers_of(const ForwardConfig& config) {
  const int keys = config.keys();
  return std::max(keys / 2, keys / 4 + config.value_dim / 2) + 44 + option_registers(config);
}

int registers_of(const BackwardConfig& config) {
  const int keys = config.own_keys();
  if (config.portable) {
    const int width = config.width() / config.warpgroups;
    return std::max(keys, width / 2) + config.keys() * width / 64 +
           (config.bias_sums == BiasSums::in_registers ? keys / 2 : 0) + 44 +
           option_registers(config);
  }
  const int sums = ceil_div(config.head_dim, 64) + ceil_div(config.value_dim, 64) +
                   (config.bias_sums == BiasSums::in_registers ? 1 : 0);
  return std::max(keys, config.head_dim / 2) + sums * keys / 2 + 36 + option_registers(config);
}

/// Sets the CTAs per SM and the pipelines' stages. Returns false if not even one CTA fits.
template <class Config>
bool fill_sm(Config& config, int max_blocks, const DeviceLimits& limits) {
  const auto fits = [&] {
    return config.shared_bytes() <= limits.shared_bytes_each(config.blocks_per_sm);
  };
  const int registers = registers_of(config);
  if (registers > kMaxRegisters) return false;
  config.blocks_per_sm = std::min(65536 / config.threads() / round_up(registers, 8), max_blocks);
  config.k_stages = config.v_stages = 1;
  config.q_stages = Config::kBackward && !config.portable ? 2 : 1;
  while (!fits()) {
    if (--config.blocks_per_sm == 0) return false;
  }
  const auto deepen = [&](std::initializer_list<int*> pipelines) {
    for (int* const stages : pipelines) {
      ++*stages;
      if (!fits()) --*stages;
    }
  };
  if (config.portable) {
    if (Config::kBackward) deepen({&config.q_stages});
    if (Config::kBackward) deepen({&config.k_stages, &config.v_stages});
  } else if (Config::kBackward || config.blocks_per_sm < 3) {
    // Forward has enough CTAs to hide its loads, and with more in flight the memory gets slower.
    deepen({&config.k_stages, &config.v_stages});
    if (!Config::kBackward || config.warpgroups > 1) deepen({&config.q_stages});
  }
  return true;
}

/// Into how many work tiles to split a head's iterations. Each split costs `overhead` more.
int best_splits(i64 heads, i64 iterations, int resident, double overhead) {
  const auto time_of = [&](i64 splits) {
    return static_cast<double>(ceil_div(heads * splits, resident)) *
           (static_cast<double>(ceil_div(iterations, splits)) + (splits > 1 ? overhead : 1));
  };
  const i64 most = std::min(iterations, ceil_div(i64{4} * resident, heads));
  i64 best = 1;
  for (i64 splits = 2; splits <= most; ++splits) {
    if (time_of(splits) < 0.9 * time_of(best)) best = splits;
  }
  return static_cast<int>(best);
}

/// The waves of CTAs to launch, if in a single wave each would have `iterations`. Some SMs get more
/// of the memory's bandwidth than others, and further waves even that out.
template <class Config>
i64 waves_of(const Config& config, i64 iterations) {
  constexpr i64 kMinWaves = Config::kBackward ? 2 : 3;
  // Narrow heads share their lines of L2 with the next CTA's. The two have to keep pace to fetch
  // each line once, and only do so for a while after they start.
  constexpr int kIterationsTogether = 6;
  const bool narrow = std::min(config.head_dim, config.value_dim) < 64;
  return std::max(kMinWaves, narrow ? iterations / kIterationsTogether : 0);
}

template <class Config>
ShortPass<Config> schedule_pass(const Config& config, const Problem& problem,
                                const DeviceLimits& limits) {
  const int heads = Config::kBackward ? problem.kv_heads : problem.heads;
  const i64 all_heads = i64{problem.sequences()} * heads;
  const int iterations =
      countable(i64{ceil_div(problem.q.rows, kWarpgroupRows)} * problem.heads / heads);
  const int resident = limits.multiprocessors * config.blocks_per_sm;
  int splits = 1;
  // In these two cases a CTA keeps to one head, or to one matrix of the bias.
  const bool has_period = problem.varlen() || config.has_resident_bias();
  const i64 period = !has_period ? 1 : problem.varlen() ? heads : bias_period(problem);
  i64 blocks = period * groups_to_fill(period, resident, /*idle=*/8);
  if (!has_period) {
    blocks = waves_of(config, all_heads * iterations / resident) * resident;
    // Backward's partial sums are written and read again in fp32, by a launch of their own.
    splits = best_splits(all_heads, iterations, resident, Config::kBackward ? 6 : 1);
    if constexpr (!Config::kBackward) {
      constexpr int kMinIterations = 4;
      splits = std::max(
          splits, static_cast<int>(std::min<i64>(blocks / all_heads, iterations / kMinIterations)));
    }
  }
  const int work_tiles = countable(all_heads * splits);
  auto grid = StaticSchedule::even(work_tiles, countable(blocks));
  // With more waves than this, the last is a small part of the whole anyway.
  if (blocks <= 2 * i64{resident}) {
    grid = tapered_schedule(work_tiles, resident, resident * 3 / 4, period).value_or(grid);
  }
  // Neighbouring CTAs take the heads of the same rows, which are usually adjacent in memory.
  return {.kernel = config,
          .schedule = {.sequences = problem.sequences(),
                       .inner = problem.inner,
                       .heads = heads,
                       .tiles = splits,
                       .together = heads},
          .grid = grid,
          .prefetching_blocks = problem.varlen() ? 0 : resident};
}

std::optional<ShortPass<ForwardConfig>> plan_forward(const Tiling& tiling, const Problem& problem,
                                                     const DeviceLimits& limits) {
  ForwardConfig config{tiling};
  // A CTA alone on its SM would leave the memory idle while it computes.
  if (!fill_sm(config, 6, limits) || config.blocks_per_sm < 2) return {};
  if (config.portable && config.width() <= 64) return schedule_pass(config, problem, limits);
  // With many scores it takes three CTAs to beat the general kernel, if there is work for that.
  const bool has_several_tiles = mean_rows(problem, problem.q) > kWarpgroupRows;
  const i64 query_tiles =
      i64{problem.sequences()} * problem.heads * ceil_div(problem.q.rows, kWarpgroupRows);
  const bool is_large = has_several_tiles || config.keys() > 128;
  if (config.blocks_per_sm < 3 && is_large && query_tiles > 4 * limits.multiprocessors) return {};
  // Narrow panels load slowly, and the general kernel uses each load for several query tiles.
  const TileShape keys = config.k_tile();
  if (has_several_tiles && keys.span < 128 && keys.panels() > 1) return {};
  return schedule_pass(config, problem, limits);
}

/// With the gradients that were asked for, or with those of `every_bias`.
std::optional<ShortPass<BackwardConfig>> plan_backward(const Tiling& tiling, const Problem& problem,
                                                       bool every_bias,
                                                       const DeviceLimits& limits) {
  std::vector<Shape> gradients;
  for (const auto& bias : problem.bias) {
    if (bias && (every_bias || bias->gradient)) gradients.push_back(bias->shape);
  }
  const auto bias_sums = bias_sums_for(tiling, problem, gradients);
  if (!bias_sums || !problem.program.has_unit_derivative() || problem.has_sinks ||
      problem.differentiates_captured())
    return {};
  BackwardConfig config{tiling};
  config.bias_sums = *bias_sums;
  constexpr int kMaxBlocks = 3;
  if (!fill_sm(config, kMaxBlocks, limits) || config.blocks_per_sm < 2) {
    config.warpgroups = 2;
    const bool has_bits = config.scores.mask || config.scores.dropout;
    if (has_bits && config.own_keys() % kBlockSide != 0) return {};
    if (!fill_sm(config, kMaxBlocks, limits)) return {};
  }
  if (config.portable && config.key_gradient_share().keys == 0) return {};
  ShortPass<BackwardConfig> pass = schedule_pass(config, problem, limits);
  pass.kernel.split = pass.schedule.tiles > 1;
  return pass;
}

bool is_candidate(const Problem& problem, bool portable) {
  // In deterministic mode a sequence's bits must not depend on the size of its tensors.
  return bytes_of(problem.type) == 2 && problem.kv_type == problem.type && !problem.paging &&
         !problem.deterministic &&
         widest_head(problem) <= (portable ? kWidestPortableHead : kWidestHead) &&
         std::min({problem.sequences(), problem.heads, problem.q.rows, problem.k.rows,
                   problem.head_dim, problem.value_dim}) > 0;
}

}  // namespace

ShortChoice choose_short(const Problem& problem, const DeviceLimits& limits) {
  const bool portable = !hopper::runs_on(limits);
  // These kernels do not mask the queries past the end, where a custom function may give NaN.
  if (!is_candidate(problem, portable) || problem.program.is_custom || problem.sparse_mask)
    return {};
  const std::span sizes = tile_sizes(problem, portable);
  const auto keys = std::ranges::lower_bound(sizes, typical_keys(problem));
  if (keys == sizes.end()) return {};

  ShortChoice choice;
  if (problem.varlen()) {
    // A work tile is a whole sequence, so there have to be many, and none far longer than the rest.
    // A small batch would also lose more by a further launch than it gains.
    if (i64{problem.sequences()} * problem.kv_heads < 2 * limits.multiprocessors) return {};
    const i64 queries = std::max(4 * i64{mean_rows(problem, problem.q)}, i64{*keys});
    choice.only = {static_cast<int>(std::min<i64>(queries, kMaxRows)), *keys};
  }

  const bool resident = can_keep_biases(problem, limits);
  const Tiling tiling{
      .scores = score_options(problem, resident ? kNoTiledBias : first_matrix_bias(problem)),
      .head_dim = padded_columns(problem.head_dim),
      .value_dim = padded_columns(problem.value_dim),
      .tile_keys = *keys,
      .varlen = problem.varlen(),
      .portable = portable};
  if (tiling.has_resident_bias() && !resident) return {};
  choice.forward = plan_forward(tiling, problem, limits);
  if (!problem.training) return choice;

  choice.backward = plan_backward(tiling, problem, false, limits);
  // Backward may be planned apart from forward, and then ask for the gradients of other biases.
  choice.saves = !choice.backward || !plan_backward(tiling, problem, true, limits);
  return choice;
}

}  // namespace rapt::cuda::short_keys
