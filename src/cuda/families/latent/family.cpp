// Hopper's kernels for 16-bit heads of up to 576, whose results two warpgroups hold between them.

#include "cuda/attention/chosen_backward.hpp"
#include "cuda/families/latent/backward_config.hpp"
#include "cuda/families/latent/forward_plan.hpp"

namespace rapt::cuda::chosen {
extern const Family kFamily;
}

namespace rapt::cuda::latent {
namespace {

using hopper::latent::BackwardConfig;
using hopper::latent::ForwardPass;

constexpr double kCost = 0.65;
constexpr double kCostOverDecode = 0.3;

bool takes(const Request& request) {
  const Problem& problem = request.problem;
  return X("LATENT", 1) && hopper::runs_on(request.limits) && bytes_of(problem.type) == 2 &&
         !hopper::fits_one_warpgroup(problem) &&
         problem.head_dim <= hopper::latent::kWidestHead &&
         problem.value_dim <= hopper::latent::kWidestValue &&
         (!problem.chosen || option_count(problem) == 0);
}

/// Only a call shows whether its values are a view of its keys.
struct EitherForward {
  ForwardPass apart;
  std::optional<ForwardPass> shared;

  void launch(const ForwardCall& forward) const {
    if (shared && forward.call.is_dry_run()) {
      const Workspace::Mark mark = forward.call.mark();
      shared->launch(forward);
      forward.call.give_back(mark);
    }
    const bool is_view = is_first_columns(forward.problem, forward.inputs.v(), forward.inputs.k());
    (shared && is_view ? *shared : apart).launch(forward);
  }

  void describe(std::ostream& text, const Problem& problem) const {
    apart.describe(text, problem);
    if (!shared) return;
    text << "\nor, if v is a view of k, which is then read once:";
    shared->describe(text, problem);
  }
};

/// The decode kernel has fewer launches and more splits, but its work tiles have 16 rows.
bool beats_decode(const Problem& problem, const DeviceLimits& limits) {
  const int rows = problem.group() * mean_rows(problem, problem.q);
  const double work_tiles = 1.0 * problem.sequences() * problem.kv_heads * ceil_div(rows, 64);
  const int splits = std::min(ceil_div(mean_rows(problem, problem.k), VarlenLoad::kFewestKeys),
                              int{SplitCosts::kMostSplits});
  if (X("FORCE", 0)) return true;
  return !problem.deterministic && option_count(problem) == 0 && problem.group() >= 8 &&
         2 * work_tiles * splits >= limits.multiprocessors;
}

std::optional<ForwardOffer> forward(const Request& request) {
  if (!takes(request)) return {};
  const Problem& problem = request.problem;
  EitherForward pass{ForwardPass(request, /*shares_rows=*/false), {}};
  if (problem.value_dim <= problem.head_dim) pass.shared.emplace(request, /*shares_rows=*/true);
  return ForwardOffer(beats_decode(problem, request.limits) ? kCostOverDecode : kCost, pass,
                      hopper::title);
}

/// Shared memory has room for keys or values, not both. So other calls go to the general kernel.
struct EitherBackward {
  ChosenBackward<BackwardConfig> shared;
  BackwardOffer apart;

  void launch_shared(const BackwardCall& backward) const {
    hopper::latent::BackwardParams params{};
    params.leading_window = backward.call.take<u32>(1);
    shared.launch(backward, params);
  }

  void launch(const BackwardCall& backward) const {
    if (backward.call.is_dry_run()) {
      const Workspace::Mark mark = backward.call.mark();
      launch_shared(backward);
      backward.call.give_back(mark);
    }
    if (values_are_keys(backward.problem, backward.operands)) return launch_shared(backward);
    apart.launch(backward);
  }

  void describe(std::ostream& text, const Problem& problem) const {
    apart.describe(text, problem);
    text << "\nor, if v is a view of k, which is then read once:";
    shared.describe(text, problem);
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
  const auto apart = chosen::kFamily.backward(request);
  if (!apart) return {};
  const BackwardConfig config{.scores = score_options(problem, kNoTiledBias),
                              .head_dim = problem.head_dim,
                              .index_block = problem.chosen->block,
                              .cached_keys = X("CACHED", 8) << 10, .windows = X("WINDOWS", 16), .ahead = X("AHEAD", 0)};
  ChosenBackward shared(config, request,
                        problem.kv_heads * ceil_div(problem.group(), hopper::kWarpgroupRows));
  shared.blocks = grid_of(config, request.limits).blocks_for(shared.work.count);
  shared.work.tiles.dynamic = shared.work.count > shared.blocks;
  return BackwardOffer(kCost, EitherBackward{shared, *apart}, hopper::title);
}

}  // namespace

extern const Family kFamily{"latent", forward, backward, /*takes_key_indices=*/true};

}  // namespace rapt::cuda::latent
