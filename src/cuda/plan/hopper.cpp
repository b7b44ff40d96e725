#include "cuda/plan/hopper.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "cuda/plan/scores.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda::hopper {
namespace {

/// Each further block on a multiprocessor also takes 1 KB for the system.
template <class Config>
bool fits(const Config& config, const DeviceLimits& limits) {
  const int blocks = config.groups.blocks_per_sm();
  return (config.shared_bytes() + 1024) * blocks <= limits.shared_bytes + 1024;
}

/// Deepens one ring as far as `most`, while the whole still fits.
template <class Config>
void deepen(Config& config, int Config::*slots, int most, const DeviceLimits& limits) {
  while (config.*slots < most) {
    ++(config.*slots);
    if (!fits(config, limits)) {
      --(config.*slots);
      return;
    }
  }
}

/// Options that need registers beyond the scores, the probabilities and the output.
bool is_heavy(const ScoreOptions& scores) {
  return scores.dropout || scores.softcap || scores.alibi || scores.bias[1].access != BiasAccess::none ||
         scores.bias[0].access == BiasAccess::strided || scores.bias[0].access == BiasAccess::per_key;
}

struct Candidate {
  int consumers;
  double slab_time;  ///< For 64 rows of the side that the consumers divide, in any one unit.
};

/// More consumers hide more of each other's latency, but make larger tiles, and so fewer and less
/// full ones. An idle consumer is taken to cost half of a busy one.
int best_consumers(std::initializer_list<Candidate> candidates, const Problem& problem,
                   const Side& side, int heads, const DeviceLimits& limits) {
  // A sequence's bits depend on its tiles, which must then not depend on the rest of the batch.
  if (problem.deterministic) return std::ranges::min(candidates, {}, &Candidate::slab_time).consumers;
  const int slabs = std::max(ceil_div(mean_rows(problem, side), kSlabRows), 1);
  const bool even = !problem.ragged() && !problem.mask && !is_banded(problem);
  const auto time_of = [&](const Candidate& candidate) {
    const int tiles = ceil_div(slabs, candidate.consumers);
    const double waves = 1.0 * tiles * heads * problem.sequences() / limits.multiprocessors;
    const double tile_slabs = (1.0 * slabs / tiles + candidate.consumers) / 2;
    return (even ? std::ceil(waves) : std::max(waves, 1.0)) * tile_slabs * candidate.slab_time;
  };
  return std::ranges::min(candidates, {}, time_of).consumers;
}

/// Whether every sequence is likely to have just one slab on this side.
bool is_one_slab(const Problem& problem, const Side& side) {
  return !problem.deterministic && mean_rows(problem, side) <= kSlabRows;
}

}  // namespace

ForwardConfig forward_config(const Problem& problem, const DeviceLimits& limits) {
  ForwardConfig config{.scores = score_options(problem, first_matrix_bias(problem)),
                       .head_dim = padded_columns(problem.head_dim, problem.type),
                       .value_dim = padded_columns(problem.value_dim, problem.type),
                       .keys = 64,
                       .q_slots = 1,
                       .kv_slots = 3};
  const bool tiled = config.bias_tile().bytes() > 0;
  const bool heavy = is_heavy(config.scores);
  config.bias_slots = tiled ? 1 : 0;
  const int widest = std::max(config.head_dim, config.value_dim);
  const auto best = [&](std::initializer_list<Candidate> candidates) {
    return best_consumers(candidates, problem, problem.q, problem.heads, limits);
  };
  int consumers = 2;
  if (is_one_slab(problem, problem.q) && widest <= 128) {
    consumers = 1;
  } else if (widest <= 64) {
    consumers = best({{2, 1.2}, {3, 1.05}, {4, 1}});
  } else if (widest <= 128) {
    consumers = best({{2, 1.07}, {3, 1}});
  }
  config.groups = {consumers, consumers > 2 ? 32 : config.value_dim > 128 ? 40 : 56};
  const bool roomy = consumers == 2 ? config.value_dim <= 160 : consumers == 3 && widest <= 64 && !heavy;
  if (roomy && !is_one_slab(problem, problem.k)) config.keys = 128;
  const bool overlap = consumers == 4 ? !heavy && !tiled && !config.scores.mask : consumers == 2 && config.value_dim <= 128;
  config.tune = overlap ? 2 : 0;
  int qs = 2, ks = 8, bs = 3;
  if (const char* t = std::getenv("TF")) std::sscanf(t, "%d,%d,%d,%d,%d,%d,%d", &config.groups.consumers, &config.groups.producer_registers, &config.keys, &qs, &ks, &bs, &config.tune);
  if (!fits(config, limits)) config.keys = 64;
  if (tiled) deepen(config, &ForwardConfig::bias_slots, 2, limits);
  deepen(config, &ForwardConfig::kv_slots, std::min(ks, 4), limits);
  deepen(config, &ForwardConfig::q_slots, qs, limits);
  deepen(config, &ForwardConfig::kv_slots, ks, limits);
  if (tiled) deepen(config, &ForwardConfig::bias_slots, bs, limits);
  return config;
}

BackwardConfig backward_config(const Problem& problem, const DeviceLimits& limits, bool dv_only) {
  BackwardConfig config{.scores = score_options(problem, first_matrix_bias(problem)),
                        .groups = {2, 40},
                        .head_dim = padded_columns(problem.head_dim, problem.type),
                        .value_dim = padded_columns(problem.value_dim, problem.type),
                        .kv_slots = 1,
                        .step_slots = 1,
                        .makes_dk_dq = !dv_only};
  const int widest = std::max(config.head_dim, config.value_dim);
  const int keys = problem.deterministic ? kMaxRows : mean_rows(problem, problem.k);
  config.makes_dv = dv_only || widest <= 128;
  config.stages_dq = widest <= 128;
  if (widest <= 96) config.groups.producer_registers = 56;
  if (keys <= 64 && widest <= 64) config.groups = {1, 56};
  if (config.head_dim > 224) config.groups.producer_registers = 24;
  config.tune = 1;
  int kvs = 2, ss = 4, staged = config.stages_dq;
  if (const char* t = std::getenv("TB")) std::sscanf(t, "%d,%d,%d,%d,%d,%d", &config.groups.consumers, &config.groups.producer_registers, &kvs, &ss, &staged, &config.tune);
  config.stages_dq = staged && !dv_only;
  if (!fits(config, limits)) config.scores = score_options(problem, -1);
  deepen(config, &BackwardConfig::step_slots, std::min(ss, 3), limits);
  deepen(config, &BackwardConfig::kv_slots, kvs, limits);
  deepen(config, &BackwardConfig::step_slots, ss, limits);
  return config;
}

BiasGradientConfig bias_gradient_config(const Problem& problem, const DeviceLimits& limits,
                                        int which) {
  BiasGradientConfig config{.scores = score_options(problem, which),
                            .groups = {2, 72},
                            .head_dim = padded_columns(problem.head_dim, problem.type),
                            .value_dim = padded_columns(problem.value_dim, problem.type),
                            .keys = mean_rows(problem, problem.k) <= 64 ? 64 : 128,
                            .step_slots = 2};
  if (mean_rows(problem, problem.q) <= 64 && config.head_dim + config.value_dim <= 128) {
    config.groups.consumers = 1;
    config.keys = 64;
  }
  if (!fits(config, limits)) config.keys = 64;
  if (!fits(config, limits)) config.step_slots = 1;
  if (!fits(config, limits)) config.scores = score_options(problem, -1);
  deepen(config, &BiasGradientConfig::step_slots, 5, limits);
  return config;
}

}  // namespace rapt::cuda::hopper
