// The kernels that take every problem on every GPU, with mma.sync and cp.async.

#include "cuda/attention/tiled_backward.hpp"
#include "cuda/attention/tiled_forward.hpp"
#include "cuda/families/portable/plan.hpp"
#include "cuda/plan/hopper_tiles.hpp"

namespace rapt::cuda::portable {
namespace {

/// Says why no other family has the problem.
auto title_for(const Request& request) {
  const Problem& problem = request.problem;
  const bool cache = problem.paging || problem.kv_type == Scalar::float8_e4m3;
  return [limits = request.limits, cache, float32 = request.terms > 1] {
    const std::string title = "portable kernels (mma.sync, cp.async), since ";
    if (limits.portable_only) return title + "RAPT_CUDA_BACKEND asks for them";
    if (!hopper::runs_on(limits)) {
      return title + "the GPU has compute capability " + limits.compute_capability() + " and " +
             std::to_string(limits.shared_bytes / 1024) + " KB of shared memory";
    }
    if (cache) return title + "only they take this cache, or these options in fp8";
    return title + (float32 ? "the inputs are float32" : "a head size is over 512");
  };
}

std::optional<ForwardOffer> forward(const Request& request) {
  TiledForward pass(forward_config(request.problem, request.limits, request.terms), request);
  pass.column_blocks = pass.kernel.chunks(pass.kernel.value_dim);
  return ForwardOffer(1, pass, title_for(request));
}

std::optional<BackwardOffer> backward(const Request& request) {
  TiledBackward<BackwardConfig, BiasGradientConfig> pass(
      backward_config(request.problem, request.limits, request.terms), request,
      [&](int /*which*/) { return bias_gradient_config(request.problem, request.terms); });
  pass.column_blocks = pass.kernel.chunks();
  if (!pass.kernel.computes_dv) pass.dv_kernel = dv_config(pass.kernel, request.limits);
  return BackwardOffer(1, pass, title_for(request));
}

}  // namespace

extern const Family kFamily{forward, backward};

}  // namespace rapt::cuda::portable
