// Each choice goes down a list, fastest first, to the first that fits the card's shared memory.
// Registers decide what is on the list: a thread has 255, and about 200 of them can hold fragments.

#include "cuda/families/portable/plan.hpp"

#include <algorithm>

#include "cuda/plan/band.hpp"
#include "cuda/plan/scores.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda::portable {
namespace {

Tiling tiling(const Problem& problem, int terms, int largest_chunk, int warps) {
  return {.scores = score_options(problem, kNoTiledBias),
          .head_dim = padded_columns(problem.head_dim),
          .value_dim = padded_columns(problem.value_dim),
          .terms = terms,
          .chunk = std::min(round_up(widest_head(problem), 32), largest_chunk),
          .warps = warps};
}

/// Whether nothing but the fragments themselves takes many registers.
bool is_light(const Tiling& tiling) {
  const ScoreOptions& scores = tiling.scores;
  return tiling.resident() && scores.program.is_identity() &&
         scores.bias[0].access == BiasAccess::none && !(scores.mask && scores.dropout);
}

}  // namespace

ForwardConfig forward_config(const Problem& problem, const DeviceLimits& limits, int terms) {
  struct Tiles {
    int warps;
    int fragments;
    int keys;
  };
  const bool few_queries = has_few_rows(problem, problem.q);
  const bool short_keys = has_few_rows(problem, problem.k);
  ForwardConfig config{};
  for (const int chunk : {256, 128, 64}) {
    for (const Tiles tiles :
         {Tiles{4, 2, 128}, {4, 2, 64}, {4, 2, 32}, {8, 1, 128}, {4, 1, 64}, {4, 1, 32}}) {
      config = {tiling(problem, terms, chunk, tiles.warps),
                tiles.fragments,
                tiles.keys,
                problem.paging.has_value(),
                problem.type == Scalar::float8_e4m3,
                problem.kv_type == Scalar::float8_e4m3};
      config.scores.type = problem.out_type();
      // A warp's 16 rows take two registers for every 4 columns of O or S. Options, streaming and
      // float32's terms multiply those of S.
      const bool light =
          is_light(config) && (is_plain(config.scores) || !(config.paged || config.fp8_kv));
      const int per_key = terms > 1 ? 4 * terms : light ? 2 : 6;
      const int columns = config.columns(config.value_dim);
      const int registers = tiles.fragments * (2 * columns + per_key * tiles.keys) / 4;
      if (registers > (terms > 1 ? 200 : 208) || (few_queries && config.queries() > 64) ||
          (short_keys && tiles.keys > 64) || (tiles.warps == 8 && is_banded(problem))) {
        continue;
      }
      if (config.shared_bytes() <= limits.shared_bytes) return config;
    }
  }
  return config;
}

BackwardConfig backward_config(const Problem& problem, const DeviceLimits& limits, int terms) {
  const bool short_keys = has_few_rows(problem, problem.k);
  BackwardConfig config{};
  for (const int chunk : {256, 128, 64, 32}) {
    for (const int warps : {8, 4}) {
      config = {tiling(problem, terms, chunk, warps)};
      config.computes_dv = config.chunk <= 128;
      if (!config.computes_dv && (warps < 8 || terms > 1 || !config.resident())) continue;
      if (config.computes_dv && short_keys && warps > 4) continue;
      if (terms > 1 && !config.resident() && chunk % segment_depth(terms) != 0) continue;
      if (terms > 1 && config.chunk > 64 && (terms > 2 || warps < 8 || !is_light(config))) continue;
      if (config.shared_bytes() > limits.shared_bytes) continue;

      if (terms == 1 && warps == 8 && config.chunk <= 64 && is_light(config)) {
        // The same keys in half the warps, so that each read of Q or dO feeds twice the MMAs.
        config.warps = 4;
        config.fragments = config.passes = 2;
      } else if (terms == 2 && config.chunk > 64) {
        config.passes = config.chunk > 96 && config.scores.dropout ? 4 : 2;
      } else if (terms == 3 || (terms * config.chunk > 64 && !is_light(config))) {
        config.passes = 2;
      }
      return config;
    }
  }
  return config;
}

BackwardConfig dv_config(BackwardConfig config, const DeviceLimits& limits) {
  config.computes_dk_dq = false;
  config.computes_dv = true;
  // There is no dQ GEMM to hide the loads, but V and dS leave room for a second stage.
  config.double_buffer = true;
  config.double_buffer = config.shared_bytes() <= limits.shared_bytes;
  return config;
}

BiasGradientConfig bias_gradient_config(const Problem& problem, int terms) {
  return {tiling(problem, terms, segment_depth(terms == 1 ? 2 : terms), 4)};
}

}  // namespace rapt::cuda::portable
