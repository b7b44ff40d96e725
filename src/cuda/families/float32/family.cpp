// Hopper's float32 forward kernel, for the scheme with float16 hi and lo terms.

#include "cuda/attention/tiled_forward.hpp"
#include "cuda/families/float32/config.hpp"
#include "cuda/plan/hopper_tiles.hpp"

namespace rapt::cuda::float32 {
namespace {

std::optional<ForwardOffer> forward(const Request& request) {
  const Problem& problem = request.problem;
  if (!hopper::runs_on(request.limits) || request.terms != 2 || problem.paging) return {};
  auto config = hopper::for_problem<hopper::Float32ForwardConfig>(problem, kNoTiledBias);
  const int widest = widest_head(problem);
  if (widest > 128 || config.head_dim % 16 != 0 || config.value_dim % 16 != 0) return {};
  if (problem.max_scores && config.value_dim > 96) return {};  // It lacks two more registers.
  config.groups = {2, 40};
  if (widest <= 64 && is_plain(config.scores) && mean_rows(problem, problem.q) > 256) {
    config.groups = {3, 32};
  }
  // A second consumer would have no rows, whereas a second CTA has a work tile of its own.
  if (widest <= 64 && !problem.varlen() && has_few_rows(problem, problem.q))
    config.groups = {1, 40};
  deepen(config, &hopper::Float32ForwardConfig::kv_stages, 4, request.limits);
  return ForwardOffer(0.6, TiledForward(config, request), [] {
    return hopper::title() + "; the rest of float32 is on the portable ones";
  });
}

}  // namespace

extern const Family kFamily{"float32", forward};

}  // namespace rapt::cuda::float32
