#include "cuda/plan/attention.hpp"

#include <algorithm>

#include "cuda/plan/grid.hpp"
#include "cuda/plan/hopper.hpp"
#include "cuda/plan/portable.hpp"
#include "cuda/plan/scores.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda {
namespace {

template <class Config>
ForwardChoice plan_forward(const Config& config, const Problem& problem,
                           const DeviceLimits& limits) {
  ForwardChoice choice{config,
                       query_work(problem, limits, config.queries(), grid_of(config, limits))};
  if constexpr (kIsPortable<Config>) choice.column_blocks = config.chunks(config.value_dim);
  return choice;
}

KernelSet choose_set(const Problem& problem, const DeviceLimits& limits, int planes) {
  const hopper::Kernels kernels = hopper::kernels_for(problem, limits, planes);
  KernelSet set{.planes = planes,
                .splits = {{{padded_columns(problem.head_dim), planes},
                            {padded_columns(problem.value_dim), planes}}}};
  if (kernels == hopper::Kernels::usual) {
    set.forward = plan_forward(hopper::forward_config(problem, limits), problem, limits);
  } else if (kernels == hopper::Kernels::wide) {
    set.forward = plan_forward(
        hopper::wide_config(problem, limits, hopper::WideConfig::Result::out), problem, limits);
  } else if (const auto config = hopper::runs_on(limits) && planes == 2
                                     ? hopper::float32_forward_config(problem, limits)
                                     : std::nullopt) {
    set.forward = plan_forward(*config, problem, limits);
  } else {
    set.forward = plan_forward(portable::forward_config(problem, limits, planes), problem, limits);
  }
  if (problem.training) set.backward = choose_backward(problem, limits, planes);
  return set;
}

void list_kernels(const KernelSet& set, std::vector<KernelSpec>& specs) {
  const auto add = [&](const auto& config) { specs.push_back(spec_of(config)); };
  std::visit(add, set.forward.kernel);
  if (set.planes > 1) std::ranges::for_each(set.splits, add);
  if (set.backward) cuda::list_kernels(*set.backward, specs);
}

}  // namespace

AttentionChoice choose_attention(const Problem& problem, const DeviceLimits& limits) {
  // Which set runs depends on every value in the batch, so repeatable bits need the one that can
  // take them all.
  const int planes = problem.type != Scalar::float32 ? 1 : problem.deterministic ? 3 : 2;
  AttentionChoice choice{.usual = choose_set(problem, limits, planes),
                         .packs_mask = problem.mask && !problem.mask_is_packed};
  if (planes == 2) choice.wide_range = choose_set(problem, limits, 3);
  choice.indexes = problem.ragged() || choice.usual.forward.work.claims;
  choice.copies = problem.head_dim % 8 != 0 || problem.value_dim % 8 != 0 ||
                  std::ranges::any_of(problem.bias, [](const auto& bias) {
                    return is_matrix(bias) && bias->shape.columns % 8 != 0;
                  });
  return choice;
}

std::vector<KernelSpec> AttentionChoice::kernels() const {
  std::vector<KernelSpec> specs;
  specs.reserve(8);
  list_kernels(usual, specs);
  if (wide_range) list_kernels(*wide_range, specs);
  if (indexes) specs.push_back(spec_of(kIndexConfig));
  if (packs_mask) specs.push_back(spec_of(kPackMaskConfig));
  if (copies) {
    for (const CopyConfig& config : kCopyConfigs) specs.push_back(spec_of(config));
  }
  return specs;
}

}  // namespace rapt::cuda
