// Hopper's kernels for 16-bit heads of up to 576, whose results two warpgroups hold between them.

#include "cuda/attention/chosen_backward.hpp"
#include "cuda/attention/shared_rows.hpp"
#include "cuda/families/latent/backward_config.hpp"
#include "cuda/families/latent/forward_plan.hpp"

namespace rapt::cuda::chosen {
extern const Family kFamily;
}

namespace rapt::cuda::latent {
namespace {

using hopper::latent::BackwardConfig;
using hopper::latent::ForwardPass;

constexpr double kCost = 0.7;
constexpr double kCostOverDecode = 0.3;

bool takes(const Request& request) {
  const Problem& problem = request.problem;
  return hopper::runs_on(request.limits) && bytes_of(problem.type) == 2 &&
         !hopper::fits_one_warpgroup(problem) && problem.head_dim <= hopper::latent::kWidestHead &&
         problem.value_dim <= hopper::latent::kWidestValue &&
         (!problem.chosen || option_count(problem) == 0);
}

/// The decode kernel has fewer launches and more splits, but only 32 rows in a work tile.
bool beats_decode(const Problem& problem) {
  const int heads = hopper::latent::choose_head_warps(problem) > 0 ? problem.group() : 1;
  return !problem.deterministic && widest_head(problem) > 256 &&
         i64{heads} * mean_rows(problem, problem.q) > 32;
}

std::optional<ForwardOffer> forward(const Request& request) {
  if (!takes(request)) return {};
  const Problem& problem = request.problem;
  ApartOrShared<ForwardPass> pass{{request, /*shares_rows=*/false}};
  if (problem.value_dim <= problem.head_dim) pass.shared.emplace(request, /*shares_rows=*/true);
  return ForwardOffer(beats_decode(problem) ? kCostOverDecode : kCost, pass, hopper::title);
}

struct BackwardPass : ChosenBackward<BackwardConfig> {
  BackwardPass(const BackwardConfig& config, const Request& request)
      : ChosenBackward(
            config, request,
            request.problem.kv_heads * ceil_div(request.problem.group(), hopper::kWarpgroupRows)) {
    blocks = grid_of(config, request.limits).blocks_for(work.count);
    work.tiles.dynamic = work.count > blocks;
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): `Offer` knows the exact type.
  void launch(const BackwardCall& backward) const {
    hopper::latent::BackwardParams params{};
    params.leading_window = backward.call.take<u32>(1);
    ChosenBackward::launch(backward, params);
  }
};

std::optional<BackwardOffer> backward(const Request& request) {
  using hopper::latent::kWidestHead;
  using hopper::latent::kWidestValue;
  const Problem& problem = request.problem;
  if (!takes(request) || !problem.chosen || !only_adds_floats(problem) ||
      problem.value_dim != kWidestValue ||
      (problem.head_dim != kWidestValue && problem.head_dim != kWidestHead)) {
    return {};
  }
  // Shared memory has room for keys or values, not both.
  const auto apart = chosen::kFamily.backward(request);
  if (!apart) return {};
  const BackwardConfig config{.scores = score_options(problem, kNoTiledBias),
                              .head_dim = problem.head_dim,
                              .index_block = problem.chosen->block};
  return BackwardOffer(kCost,
                       ApartOrShared<BackwardOffer, BackwardPass>{*apart, {{config, request}}},
                       hopper::title);
}

}  // namespace

extern const Family kFamily{"latent", forward, backward, /*takes_key_indices=*/true};

}  // namespace rapt::cuda::latent
