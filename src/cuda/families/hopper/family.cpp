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

/// The problem to choose tiles for. Where the short sequences of a packed batch have a kernel of
/// their own, the mean length says nothing of the rest, which may be very long. Tiles for a middle
/// length lose little either way.
Problem typical_problem(const Request& request) {
  constexpr int kMiddleRows = 2 * kWarpgroupRows;
  Problem typical = request.problem;
  if (request.taken && request.taken->lengths.keys > 0 && typical.q.packed && typical.k.packed) {
    typical.inner = std::clamp(ceil_div(std::max(typical.q.rows, typical.k.rows), kMiddleRows), 1,
                               typical.inner);
  }
  return typical;
}

double cost_of(const ForwardPass& pass, const Problem& problem) {
  // With split-KV it also beats the decode kernel, once its 64-row tiles are over half full. A
  // varlen batch takes it more launches, and may have sequences that the decode kernel should get.
  const bool beats_decode =
      pass.kernel.splits_varlen
          ? problem.q.rows > kWarpgroupRows && !problem.q.packed && !problem.q.has_used_lengths
          : pass.splits.last_wave.split() && problem.q.rows > kWarpgroupRows / 2;
  return beats_decode ? kCost / 2 : kCost;
}

/// Runs the bfloat16 kernel on widened copies of fp8 inputs, where fp8 GEMMs will not do.
struct WidenedPass {
  Problem wide;
  ForwardPass pass;

  void launch(const ForwardCall& forward) const {
    Inputs inputs = forward.inputs.widened(wide.kv_type == wide.type);
    pass.launch({forward.call, wide, forward.operands, inputs, forward.results});
  }

  void describe(std::ostream& text, const Problem& /*problem*/) const {
    pass.describe(text, wide);
    text << (wide.kv_type == wide.type ? "; q, k and v are" : "; q is")
         << " widened to bfloat16 first";
  }
};

std::optional<ForwardOffer> widened_forward(const Request& request) {
  const Problem wide = widened_problem(request.problem);
  const ForwardPass pass(widened_config(wide, request.limits, !request.taken),
                         {wide, request.limits, 1, false, request.taken});
  return ForwardOffer(cost_of(pass, wide), WidenedPass{wide, pass}, title);
}

std::optional<ForwardOffer> forward(const Request& request) {
  if (!takes(request)) return {};
  const auto config = forward_config(typical_problem(request), request.limits, !request.taken);
  if (!config || request.needs_lse) return widened_forward(request);
  const ForwardPass pass(*config, request);
  return ForwardOffer(cost_of(pass, request.problem), pass, title);
}

std::optional<BackwardOffer> backward(const Request& request) {
  if (!takes(request)) return {};
  const Problem& problem = request.problem;
  const DeviceLimits& limits = request.limits;
  TiledBackward<BackwardConfig, BiasGradientConfig> pass(
      backward_config(typical_problem(request), limits), request,
      [&](int which) { return bias_gradient_config(problem, limits, which); });
  if (!pass.kernel.computes_dv) pass.dv_kernel = dv_config(pass.kernel, problem, limits);
  pass.lse_operands = pass.kernel.lse_in_gemm || (pass.dv_kernel && pass.dv_kernel->lse_in_gemm);
  overlap_prepare(pass, problem, limits);
  return BackwardOffer(kCost, pass, title);
}

}  // namespace

extern const Family kFamily{"hopper", forward, backward};

}  // namespace rapt::cuda::hopper
