// Each choice goes down a list, fastest first, to the first that fits the card's shared memory.
// Registers decide what is on the list: a thread has 255, and about 200 of them can hold fragments.

#include "cuda/plan/portable.hpp"

#include <cstdio>
#include <cstdlib>

#include "cuda/plan/scores.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda::portable {
namespace {

Tiling tiling(const Problem& problem, int planes, int largest_chunk, int warps) {
  return {.scores = score_options(problem, kNoTiledBias),
          .head_dim = padded_columns(problem.head_dim),
          .value_dim = padded_columns(problem.value_dim),
          .planes = planes,
          .chunk = std::min(round_up(widest_head(problem), 32), largest_chunk),
          .warps = warps};
}

}  // namespace

ForwardConfig forward_config(const Problem& problem, const DeviceLimits& limits, int planes) {
  struct Tiles {
    int warps;
    int fragments;
    int keys;
  };
  const bool few_queries = is_one_slab(problem, problem.q);
  ForwardConfig config{};
  if (const char* t = std::getenv("TX")) {
    Tiles x;
    std::sscanf(t, "%d,%d,%d", &x.warps, &x.fragments, &x.keys);
    return {tiling(problem, planes, 256, x.warps), x.fragments, x.keys};
  }
  for (const int chunk : {256, 128, 64}) {
    for (const Tiles tiles :
         {Tiles{4, 2, 64}, {4, 2, 32}, {8, 1, 64}, {4, 1, 64}, {8, 1, 32}, {4, 1, 32}}) {
      config = {tiling(problem, planes, chunk, tiles.warps), tiles.fragments, tiles.keys};
      // The output, the scores and the probabilities, and what options and planes add to them.
      const int per_key =
          planes == 1 ? (is_plain(config.scores) && config.resident() ? 3 : 5) : 2 + planes;
      const int registers =
          tiles.fragments * (2 * config.columns(config.value_dim) + per_key * tiles.keys) / 4;
      if (registers > 224 || (few_queries && config.queries() > 64)) continue;
      if (config.shared_bytes() <= limits.shared_bytes) return config;
    }
  }
  return config;
}

BackwardConfig backward_config(const Problem& problem, const DeviceLimits& limits, int planes) {
  const bool few_keys = is_one_slab(problem, problem.k);
  BackwardConfig config{};
  for (const int chunk : {256, 128, 64, 32}) {
    for (const int warps : {8, 4}) {
      config = {tiling(problem, planes, chunk, warps)};
      config.makes_dv = config.chunk <= 128;
      if (!config.makes_dv && (warps < 8 || planes > 1 || !config.resident())) continue;
      if (planes > 1 && !config.resident() && chunk % run_of(planes) != 0) continue;
      if (config.makes_dv && few_keys && warps > 4) continue;
      if (planes > 1 && config.chunk > 64 &&
          !(planes == 2 && is_plain(config.scores) && config.resident()))
        continue;
      if (config.shared_bytes() > limits.shared_bytes) continue;
      if (const char* t = std::getenv("TY"); t && config.resident()) {
        int db = 0;
        std::sscanf(t, "%d,%d,%d,%d", &config.warps, &config.fragments, &config.passes, &db);
        config.double_buffer = db;
      }
      return config;
    }
  }
  return config;
}

BackwardConfig dv_config(BackwardConfig config, const DeviceLimits& limits) {
  config.makes_dk_dq = false;
  config.makes_dv = true;
  // With no dQ to load under, it takes the room that V and dS leave.
  config.double_buffer = true;
  config.double_buffer = config.shared_bytes() <= limits.shared_bytes;
  return config;
}

BiasGradientConfig bias_gradient_config(const Problem& problem, int planes) {
  return {tiling(problem, planes, run_of(planes == 1 ? 2 : planes), 4)};
}

}  // namespace rapt::cuda::portable
