// Hopper's backward kernels for 16-bit heads whose results one warpgroup cannot hold.

#include "cuda/attention/tiled_backward.hpp"
#include "cuda/families/portable/plan.hpp"
#include "cuda/families/wide/chunks.hpp"
#include "cuda/families/wide/config.hpp"
#include "cuda/plan/hopper_tiles.hpp"

namespace rapt::cuda::wide {
namespace {

using hopper::WideConfig;
using Result = WideConfig::Result;

constexpr double kCost = 0.7;
constexpr double kChunkedCost = 0.3;
constexpr int kWidestValues = 512;
constexpr int kWidestKeys = 576;

bool takes(const Request& request) {
  const Problem& problem = request.problem;
  return hopper::runs_on(request.limits) && request.terms == 1 &&
         !hopper::fits_one_warpgroup(problem);
}

WideConfig config_for(const Request& request, Result result) {
  auto config = hopper::for_problem<WideConfig>(request.problem, kNoTiledBias);
  config.result = result;
  // With two resident operands, shared memory has room to stream only half as many rows.
  config.stream_rows = config.needs_dp() || hopper::is_heavy(config.scores) ? 32 : 64;
  // The widest dQ leaves the options few registers.
  if (result == Result::dq && config.head_dim > kWidestValues &&
      option_count(request.problem) >= 2) {
    config.stream_rows = 16;
  }
  config.qk_stages = config.dov_stages = 1;
  for (const int most : {2, 3}) {
    deepen(config, &WideConfig::qk_stages, most, request.limits);
    deepen(config, &WideConfig::dov_stages, most, request.limits);
  }
  return config;
}

/// Chunks need lengths that the host knows, which a sequence with repeatable bits may not count on.
/// Their number follows the band, so a sparse mask could leave most of them empty.
bool can_chunk(const Problem& problem) {
  return !problem.varlen() && !problem.deterministic && !problem.sparse_mask &&
         min(problem.sequences() * i64{problem.heads}, i64{min(problem.q.rows, problem.k.rows)}) >
             0;
}

/// Whether over half of a tile of 128 x 128 scores would be padding, or outside the window.
bool is_narrow(const Problem& problem) {
  return band_reach(problem, 1, min(problem.q.rows, problem.k.rows)) <= hopper::kWarpgroupRows;
}

std::optional<BackwardOffer> backward(const Request& request) {
  if (!takes(request)) return {};
  const Problem& problem = request.problem;
  const bool stays_resident = problem.head_dim <= kWidestKeys && problem.value_dim <= kWidestValues;
  if (can_chunk(problem) && !(stays_resident && is_narrow(problem))) {
    return BackwardOffer(kChunkedCost, ChunkedBackward(request), hopper::title);
  }
  if (!stays_resident) return {};
  TiledBackward<WideConfig, portable::BiasGradientConfig> pass(
      config_for(request, Result::dk), request,
      [&](int /*which*/) { return portable::bias_gradient_config(problem, 1); });
  pass.dv_kernel = config_for(request, Result::dv);
  const WideConfig& dq = pass.dq_kernel.emplace(config_for(request, Result::dq));
  pass.dq_work = query_work(problem, request.limits, dq.queries(), grid_of(dq, request.limits));
  return BackwardOffer(kCost, pass, hopper::title);
}

}  // namespace

extern const Family kFamily{"wide", nullptr, backward};

}  // namespace rapt::cuda::wide
