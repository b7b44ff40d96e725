// Hopper's float32 kernels, for the scheme with float16 hi and lo terms.

#include "cuda/attention/tiled_backward.hpp"
#include "cuda/attention/tiled_forward.hpp"
#include "cuda/families/float32/config.hpp"
#include "cuda/families/portable/plan.hpp"
#include "cuda/plan/hopper_tiles.hpp"

namespace rapt::cuda::float32 {
namespace {

constexpr double kCost = 0.6;

bool takes(const Request& request) {
  const Problem& problem = request.problem;
  return hopper::runs_on(request.limits) && request.terms == 2 && !problem.paging &&
         widest_head(problem) <= 128 && padded_columns(problem.head_dim) % 16 == 0 &&
         padded_columns(problem.value_dim) % 16 == 0;
}

std::string title() { return hopper::title() + "; the rest of float32 is on the portable ones"; }

std::optional<ForwardOffer> forward(const Request& request) {
  if (!takes(request)) return {};
  const Problem& problem = request.problem;
  auto config = hopper::for_problem<hopper::Float32ForwardConfig>(problem, kNoTiledBias);
  const int widest = widest_head(problem);
  if (problem.max_scores && config.value_dim > 96) return {};  // It lacks two more registers.
  config.groups = {2, 40};
  if (widest <= 64 && is_plain(config.scores) && mean_rows(problem, problem.q) > 256) {
    config.groups = {3, 32};
  }
  // A second consumer would have no rows, whereas a second CTA has a work tile of its own.
  if (widest <= 64 && !problem.varlen() && has_few_rows(problem, problem.q))
    config.groups = {1, 40};
  deepen(config, &hopper::Float32ForwardConfig::kv_stages, 4, request.limits);
  return ForwardOffer(kCost, TiledForward(config, request), title);
}

std::optional<BackwardOffer> backward(const Request& request) {
  using Config = hopper::Float32BackwardConfig;
  const Problem& problem = request.problem;
  // The scores and dP are in different warpgroups, so no derivative may come between them.
  if (!takes(request) || problem.program.is_custom || !problem.program.has_unit_derivative())
    return {};
  auto config = hopper::for_problem<Config>(problem, kNoTiledBias);
  config.groups = {2, 40};
  if (config.widest() <= 64 && is_plain(config.scores)) config.groups = {3, 32};
  deepen(config, &Config::score_stages, 2, request.limits);
  deepen(config, &Config::q_stages, 3, request.limits);
  deepen(config, &Config::kv_stages, 2, request.limits);
  deepen(config, &Config::score_stages, config.groups.consumers, request.limits);
  const TiledBackward<Config, portable::BiasGradientConfig> pass(
      config, request,
      [&](int /*which*/) { return portable::bias_gradient_config(problem, Config::terms); });
  return BackwardOffer(kCost, pass, title);
}

}  // namespace

extern const Family kFamily{"float32", forward, backward};

}  // namespace rapt::cuda::float32
