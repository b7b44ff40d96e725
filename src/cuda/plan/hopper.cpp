#include "cuda/plan/hopper.hpp"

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

bool is_plain(const ScoreOptions& scores) {
  return !scores.mask && !scores.dropout && !scores.scaled;
}

}  // namespace

ForwardConfig forward_config(const Problem& problem, const DeviceLimits& limits) {
  ForwardConfig config{.scores = score_options(problem, first_matrix_bias(problem)),
                       .head_dim = padded_columns(problem.head_dim, problem.type),
                       .value_dim = padded_columns(problem.value_dim, problem.type),
                       .keys = 128,
                       .q_slots = 1,
                       .kv_slots = 3};
  const bool tiled = config.bias_tile().bytes() > 0;
  config.bias_slots = tiled ? 1 : 0;
  const int queries = problem.deterministic ? kMaxRows : mean_rows(problem, problem.q);
  const int keys = problem.deterministic ? kMaxRows : mean_rows(problem, problem.k);
  if (queries <= 64 && config.head_dim <= 128 && config.value_dim <= 128) {
    config.groups = {1, 56};
  } else if (config.value_dim <= 64 && config.head_dim <= 64 && is_plain(config.scores) &&
             queries > 1500) {
    config.groups = {3, 32};
  } else {
    config.groups = {2, 56};
  }
  if (config.value_dim > 128) config.groups.producer_registers = 40;
  if (config.value_dim > 160) config.keys = is_plain(config.scores) ? 96 : 64;
  if (keys <= 64 || config.groups.consumers == 1) config.keys = 64;
  int qs = 2, ks = 8, bs = 2;
  if (const char* t = std::getenv("TF"))
    std::sscanf(t, "%d,%d,%d,%d,%d,%d,%d", &config.groups.consumers,
                &config.groups.producer_registers, &config.keys, &qs, &ks, &bs, &config.tune);
  if (!fits(config, limits)) config.keys = 64;
  if (tiled) deepen(config, &ForwardConfig::bias_slots, bs, limits);
  deepen(config, &ForwardConfig::kv_slots, std::min(ks, 4), limits);
  deepen(config, &ForwardConfig::q_slots, qs, limits);
  deepen(config, &ForwardConfig::kv_slots, ks, limits);
  return config;
}

BackwardConfig backward_config(const Problem& problem, const DeviceLimits& limits) {
  BackwardConfig config{.scores = score_options(problem, first_matrix_bias(problem)),
                        .groups = {2, 24},
                        .head_dim = padded_columns(problem.head_dim, problem.type),
                        .value_dim = padded_columns(problem.value_dim, problem.type),
                        .queries = 64,
                        .kv_slots = 1,
                        .step_slots = 2};
  const int widest = std::max(config.head_dim, config.value_dim);
  const int keys = problem.deterministic ? kMaxRows : mean_rows(problem, problem.k);
  config.wide = widest > 128;
  if (config.wide || widest <= 96) config.groups.producer_registers = 56;
  else if (config.scores.mask) config.groups.producer_registers = 40;
  if (keys <= 64 && widest <= 64) config.groups = {1, 56};
  config.kv_in_registers = widest <= 64 && config.groups.consumers == 2 && is_plain(config.scores);
  
  int kvs = 2, ss = 4, regs = config.kv_in_registers, tune = config.tune;
  if (const char* t = std::getenv("TB"))
    std::sscanf(t, "%d,%d,%d,%d,%d,%d,%d", &config.groups.consumers,
                &config.groups.producer_registers, &config.queries, &kvs, &ss, &regs, &tune);
  config.kv_in_registers = regs;
  config.tune = tune;
  config.dq_slots = config.wide ? 0 : 1;
  if (!fits(config, limits)) config.scores = score_options(problem, -1);
  deepen(config, &BackwardConfig::step_slots, std::min(ss, 3), limits);
  if (!config.wide) {
    config.dq_slots = config.groups.consumers;
    if (!fits(config, limits)) config.dq_slots = 1;
  }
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
