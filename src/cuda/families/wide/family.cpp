// Hopper's kernels for 16-bit heads of up to 512, whose results two warpgroups hold between them.

#include "cuda/attention/tiled_backward.hpp"
#include "cuda/attention/tiled_forward.hpp"
#include "cuda/families/portable/plan.hpp"
#include "cuda/families/wide/config.hpp"
#include "cuda/plan/hopper_tiles.hpp"

namespace rapt::cuda::wide {
namespace {

using hopper::WideConfig;
using Result = WideConfig::Result;

constexpr double kCost = 0.7;
constexpr int kWidestHead = 512;

bool takes(const Request& request) {
  const Problem& problem = request.problem;
  return hopper::runs_on(request.limits) && request.terms == 1 && !problem.paging &&
         problem.kv_type != Scalar::float8_e4m3 && !hopper::fits_one_warpgroup(problem) &&
         widest_head(problem) <= kWidestHead;
}

WideConfig config_for(const Request& request, Result result) {
  auto config = hopper::for_problem<WideConfig>(request.problem, kNoTiledBias);
  config.result = result;
  // With two resident operands, shared memory has room to stream only half as many rows.
  config.stream_rows = config.needs_dp() || hopper::is_heavy(config.scores) ? 32 : 64;
  config.qk_stages = config.dov_stages = 1;
  for (const int most : {2, 3}) {
    deepen(config, &WideConfig::qk_stages, most, request.limits);
    deepen(config, &WideConfig::dov_stages, most, request.limits);
  }
  return config;
}

std::optional<ForwardOffer> forward(const Request& request) {
  if (!takes(request)) return {};
  const TiledForward pass(config_for(request, Result::out), request);
  return ForwardOffer(kCost, pass, hopper::title);
}

std::optional<BackwardOffer> backward(const Request& request) {
  if (!takes(request)) return {};
  TiledBackward<WideConfig, portable::BiasGradientConfig> pass(
      config_for(request, Result::dk), request,
      [&](int /*which*/) { return portable::bias_gradient_config(request.problem, 1); });
  pass.dv_kernel = config_for(request, Result::dv);
  const WideConfig& dq = pass.dq_kernel.emplace(config_for(request, Result::dq));
  pass.dq_work =
      query_work(request.problem, request.limits, dq.queries(), grid_of(dq, request.limits));
  return BackwardOffer(kCost, pass, hopper::title);
}

}  // namespace

extern const Family kFamily{"wide", forward, backward};

}  // namespace rapt::cuda::wide
