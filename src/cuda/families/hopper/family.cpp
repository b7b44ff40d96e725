// Hopper's general kernels: 16-bit and fp8 inputs of any length, with heads up to 256.

#include "cuda/attention/tiled_backward.hpp"
#include "cuda/families/hopper/backward/plan.hpp"
#include "cuda/families/hopper/forward/plan.hpp"
#include "cuda/plan/hopper_tiles.hpp"

namespace rapt::cuda::hopper {
namespace {

constexpr double kCost = 0.6;

bool takes(const Request& request) {
  return runs_on(request.limits) && request.terms == 1 && fits_one_warpgroup(request.problem);
}

std::optional<ForwardOffer> forward(const Request& request) {
  const Problem& problem = request.problem;
  if (!takes(request) || request.needs_lse) return {};
  const auto config = forward_config(problem, request.limits, !request.taken);
  if (!config) return {};
  const ForwardPass pass(*config, request);
  // With split-KV it also beats the decode kernel, once its 64-row tiles are over half full.
  const bool beats_decode = pass.last_wave.split() && problem.q.rows > kWarpgroupRows / 2;
  return ForwardOffer(beats_decode ? kCost / 2 : kCost, pass, title);
}

std::optional<BackwardOffer> backward(const Request& request) {
  if (!takes(request)) return {};
  const Problem& problem = request.problem;
  const DeviceLimits& limits = request.limits;
  TiledBackward<BackwardConfig, BiasGradientConfig> pass(
      backward_config(problem, limits), request,
      [&](int which) { return bias_gradient_config(problem, limits, which); });
  if (!pass.kernel.computes_dv) pass.dv_kernel = dv_config(pass.kernel, problem, limits);
  pass.lse_operands = pass.kernel.lse_in_gemm || (pass.dv_kernel && pass.dv_kernel->lse_in_gemm);
  overlap_prepare(pass, problem, limits);
  return BackwardOffer(kCost, pass, title);
}

}  // namespace

extern const Family kFamily{"hopper", forward, backward};

}  // namespace rapt::cuda::hopper
