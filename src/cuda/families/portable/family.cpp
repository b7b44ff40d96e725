// The kernels that take every problem on every GPU, with mma.sync and cp.async.
//
// Each choice goes down a list, fastest first, to the first that fits the card's shared memory.
// Registers decide what is on the list: a thread has 255, and about 200 of them can hold fragments.

#include <algorithm>

#include "cuda/attention/tiled_backward.hpp"
#include "cuda/attention/tiled_forward.hpp"
#include "cuda/families/portable/plan.hpp"
#include "cuda/plan/hopper_tiles.hpp"

namespace rapt::cuda::portable {
namespace {

/// Whether nothing but the fragments themselves takes many registers.
bool is_light(const Tiling& tiling) {
  const ScoreOptions& scores = tiling.scores;
  const BiasAccess bias = scores.bias[0].access;
  const bool has_light_bias = bias == BiasAccess::tiled && !scores.mask && !scores.dropout &&
                              scores.bias[1].access == BiasAccess::none;
  return tiling.resident() && scores.program.is_identity() &&
         (bias == BiasAccess::none || has_light_bias) && !(scores.mask && scores.dropout);
}

/// On Hopper these kernels get only float32, very wide heads and a few heads in fp8.
bool may_tile_bias(const Request& request) {
  return request.terms == 1 && !hopper::runs_on(request.limits);
}

bool may_be_lean(const Tiling& tiling, const Request& request) {
  return tiling.terms == 1 && tiling.resident() && !hopper::runs_on(request.limits);
}

/// Sends the first bias that is a matrix through shared memory, if that has room.
template <class Config>
void tile_bias(Config& config, const Request& request) {
  if (!may_tile_bias(request) || !config.resident()) return;
  Config tiled = config;
  const int which = first_matrix_bias(request.problem);
  tiled.scores.bias[which] = score_options(request.problem, which).bias[which];
  if (tiled.shared_bytes() <= request.limits.shared_bytes) config = tiled;
}

ForwardConfig forward_config(const Request& request) {
  const auto& [problem, limits, terms, needs_lse, taken] = request;
  const bool few_queries = has_few_rows(problem, problem.q);
  const bool few_keys = has_few_rows(problem, problem.k);
  ForwardConfig config{};
  for (const int chunk : {256, 128, 64}) {
    for (const Tiles tiles : {Tiles{4, 128, 128},
                              {4, 128, 64},
                              {4, 128, 32},
                              {8, 128, 128},
                              {4, 64, 64},
                              {4, 64, 32}}) {
      config = {tiling(problem, terms, chunk, tiles), problem.paging.has_value(),
                problem.type == Scalar::float8_e4m3, problem.kv_type == Scalar::float8_e4m3};
      config.scores.type = problem.out_type();
      config.lean = may_be_lean(config, request) && !config.paged && !config.fp8_kv;
      // A sequence's bits depend on its tiles, and whether a bias is a matrix on the whole batch.
      if (!problem.deterministic) tile_bias(config, request);
      // With 128 keys, a tile of the bias would leave no room for a second CTA on most cards.
      if (config.bias().bytes() > 0 && tiles.keys > 64) continue;
      // A warp's 16 rows take two registers for every 4 columns of O or S. Options, streaming and
      // float32's terms multiply those of S.
      const bool light =
          is_light(config) && (is_plain(config.scores) || !(config.paged || config.fp8_kv));
      const int per_key = terms > 1 ? 4 * terms : light ? 2 : 6;
      const int columns = config.columns(config.value_dim);
      const int registers = config.fragments() * (2 * columns + per_key * tiles.keys) / 4;
      if (registers > (terms > 1 ? 200 : 208) || (few_queries && config.queries() > 64) ||
          (few_keys && tiles.keys > 64) || (tiles.warps == 8 && is_banded(problem))) {
        continue;
      }
      if (config.shared_bytes() > limits.shared_bytes) continue;
      tile_bias(config, request);
      return config;
    }
  }
  return config;
}

BackwardConfig backward_config(const Request& request) {
  const auto& [problem, limits, terms, needs_lse, taken] = request;
  const bool few_keys = has_few_rows(problem, problem.k);
  BackwardConfig config{};
  for (const int chunk : {256, 128, 64, 32}) {
    for (const int warps : {8, 4}) {
      config = {tiling(problem, terms, chunk, {warps, 64, 16 * warps})};
      config.computes_dv = config.chunk <= 128;
      if (!config.computes_dv && (warps < 8 || terms > 1 || !config.resident())) continue;
      if (config.computes_dv && few_keys && warps > 4) continue;
      if (terms > 1 && !config.resident() && chunk % segment_depth(terms) != 0) continue;
      if (terms > 1 && config.chunk > 64 && (terms > 2 || warps < 8 || !is_light(config))) continue;
      if (config.shared_bytes() > limits.shared_bytes) continue;
      config.lean = may_be_lean(config, request);
      tile_bias(config, request);

      // A tile of the bias may leave room for only one CTA, which then needs all its warps.
      const bool is_alone =
          config.bias().bytes() > 0 && config.shared_bytes() > limits.shared_bytes_each(2);
      if (terms == 1 && warps == 8 && config.chunk <= 64 && is_light(config) && !is_alone) {
        // The same keys in half the warps, so that each read of Q or dO feeds twice the MMAs.
        config.warps = 4;
        config.passes = 2;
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

/// The second launch, for a first that does not compute dV.
BackwardConfig dv_config(BackwardConfig config, const DeviceLimits& limits) {
  config.computes_dk_dq = false;
  config.computes_dv = true;
  // There is no dQ GEMM to hide the loads, but V and dS leave room for a second stage.
  config.double_buffer = true;
  config.double_buffer = config.shared_bytes() <= limits.shared_bytes;
  return config;
}

/// For the gradient of bias `which`, or with `kNoTiledBias` of something else.
BiasGradientConfig gradient_config(const Request& request, int which) {
  BiasGradientConfig config = bias_gradient_config(request.problem, request.terms);
  if (!may_tile_bias(request)) return config;
  config.scores = score_options(request.problem, which);
  // Its iterations are short, and it takes three CTAs to hide their loads.
  if (is_light(config) && config.bias().bytes() > 0) config.blocks_per_sm = 3;
  return config;
}

/// After the kernels for short sequences few work tiles are left, but the host cannot tell how few.
/// A CTA for each that there might be would take longer than they do.
template <class Pass>
void persist_after_short(Pass& pass, const Request& request) {
  if (!request.taken || request.taken->lengths.keys == 0) return;
  pass.kernel.persistent = true;
  pass.work.blocks = std::min(pass.work.blocks, grid_of(pass.kernel, request.limits).resident);
  pass.work.dynamic = true;
}

std::optional<ForwardOffer> forward(const Request& request) {
  auto pass = forward_pass(request);
  persist_after_short(pass, request);
  return ForwardOffer(1, pass, title_for(request));
}

std::optional<BackwardOffer> backward(const Request& request) {
  TiledBackward<BackwardConfig, BiasGradientConfig> pass(
      backward_config(request), request,
      [&](int which) { return gradient_config(request, which); });
  pass.column_blocks = pass.kernel.chunks();
  persist_after_short(pass, request);
  if (!pass.kernel.computes_dv) pass.dv_kernel = dv_config(pass.kernel, request.limits);
  return BackwardOffer(1, pass, title_for(request));
}

}  // namespace

std::function<std::string()> title_for(const Request& request) {
  const Problem& problem = request.problem;
  const bool cache = problem.paging || problem.kv_type == Scalar::float8_e4m3;
  return [limits = request.limits, cache, float32 = request.terms > 1] {
    const std::string title = "portable kernels (mma.sync, cp.async), since ";
    if (limits.portable_only) return title + "RAPT_CUDA_BACKEND asks for them";
    if (!hopper::runs_on(limits)) {
      return title + "the GPU has compute capability " + limits.compute_capability() + " and " +
             std::to_string(limits.shared_bytes / 1024) + " KB of shared memory";
    }
    if (cache) return title + "only they take this cache";
    return title + (float32 ? "the inputs are float32" : "a head size is over 512");
  };
}

Tiling tiling(const Problem& problem, int terms, int largest_chunk, Tiles tiles) {
  return {.scores = score_options(problem, kNoTiledBias),
          .head_dim = padded_columns(problem.head_dim),
          .value_dim = padded_columns(problem.value_dim),
          .terms = terms,
          .chunk = std::min(round_up(widest_head(problem), 32), largest_chunk),
          .warps = tiles.warps,
          .tile_queries = tiles.queries,
          .tile_keys = tiles.keys};
}

TiledForward<ForwardConfig> forward_pass(const Request& request) {
  TiledForward pass(forward_config(request), request);
  pass.column_blocks = pass.kernel.chunks(pass.kernel.value_dim);
  return pass;
}

BiasGradientConfig bias_gradient_config(const Problem& problem, int terms) {
  const int chunk = segment_depth(terms == 1 ? 2 : terms);
  return {tiling(problem, terms, chunk, {4, 64, terms > 2 ? 32 : 64})};
}

extern const Family kFamily{"portable", forward, backward};

}  // namespace rapt::cuda::portable
