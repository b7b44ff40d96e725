#include "cuda/plan/attention.hpp"

#include <algorithm>

#include "cuda/plan/grid.hpp"
#include "cuda/plan/hopper.hpp"
#include "cuda/plan/hopper_forward.hpp"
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
  choice.column_blocks = padded_columns(problem.value_dim) / config.value_dim;
  if constexpr (kIsPortable<Config>) choice.column_blocks = config.chunks(config.value_dim);
  return choice;
}

std::optional<ForwardChoice> hopper_forward(const Problem& problem, const DeviceLimits& limits,
                                            int planes) {
  const auto plan = [&](const auto& config) {
    return config ? std::optional(plan_forward(*config, problem, limits)) : std::nullopt;
  };
  const hopper::Kernels kernels = hopper::kernels_for(problem, limits, planes);
  if (kernels == hopper::Kernels::usual) return plan(hopper::forward_config(problem, limits));
  if (!hopper::runs_on(limits) || problem.paging || problem.kv_type == Scalar::float8_e4m3)
    return {};
  if (planes == 2) return plan(hopper::float32_forward_config(problem, limits));
  if (kernels != hopper::Kernels::wide) return {};
  return plan_forward(hopper::wide_config(problem, limits, hopper::WideConfig::Result::out),
                      problem, limits);
}

KernelSet choose_set(const Problem& problem, const DeviceLimits& limits, int planes) {
  const auto portable_forward = [&] {
    return plan_forward(portable::forward_config(problem, limits, planes), problem, limits);
  };
  const auto on_hopper = hopper_forward(problem, limits, planes);
  KernelSet set{.planes = planes,
                .splits = {{{padded_columns(problem.head_dim), planes},
                            {padded_columns(problem.value_dim), planes}}},
                .forward = on_hopper ? *on_hopper : portable_forward()};
  // fp8 products sum q . k in 14 bits. The output does not show that, but the LSE would.
  if (on_hopper && problem.type == Scalar::float8_e4m3) set.forward_with_lse = portable_forward();
  if (problem.training) set.backward = choose_backward(problem, limits, planes);
  return set;
}

void list_kernels(const KernelSet& set, std::vector<KernelSpec>& specs) {
  const auto add = [&](const auto& config) { specs.push_back(spec_of(config)); };
  std::visit(add, set.forward.kernel);
  if (set.forward_with_lse) std::visit(add, set.forward_with_lse->kernel);
  if (set.planes > 1) std::ranges::for_each(set.splits, add);
  if (set.backward) cuda::list_kernels(*set.backward, specs);
}

}  // namespace

AttentionChoice choose_attention(const Problem& problem, const DeviceLimits& limits) {
  // Which set runs depends on every value in the batch, so repeatable bits need the one that can
  // take them all.
  const int planes = problem.type != Scalar::float32 ? 1 : problem.deterministic ? 3 : 2;
  AttentionChoice choice{.usual = choose_set(problem, limits, planes),
                         .decode = choose_decode(problem, limits),
                         .checks_pages = problem.paging.has_value(),
                         .packs_mask = problem.mask && !problem.mask_is_packed};
  if (planes == 2) choice.wide_range = choose_set(problem, limits, 3);
  if (choice.decode) {
    const int fewest_rows = choice.decode->division.most_queries + 1;
    choice.usual.forward.work.fewest_rows = fewest_rows;
    if (auto& other = choice.usual.forward_with_lse) other->work.fewest_rows = fewest_rows;
  } else {
    choice.few_keys = choose_short(problem, limits);
  }
  if (choice.few_keys.does_all_backward()) choice.usual.backward.reset();
  choice.indexes = problem.ragged() || choice.usual.forward.work.claims;
  const bool tiles_bias =
      choice.runs_usual_forward() || choice.usual.backward || choice.few_keys.tiles_bias();
  choice.copies = stored_columns(problem.head_dim, problem.kv_type) != problem.head_dim ||
                  stored_columns(problem.value_dim, problem.kv_type) != problem.value_dim ||
                  std::ranges::any_of(problem.bias, [&](const auto& bias) {
                    return tiles_bias && is_matrix(bias) && bias->shape.columns % 8 != 0;
                  });
  return choice;
}

std::vector<KernelSpec> AttentionChoice::kernels() const {
  std::vector<KernelSpec> specs;
  specs.reserve(8);
  if (decode) specs.push_back(spec_of(decode->kernel));
  if (decode && decode->merge) specs.push_back(spec_of(*decode->merge));
  cuda::list_kernels(few_keys, specs);
  if (few_keys.does_all_forward() && usual.backward) cuda::list_kernels(*usual.backward, specs);
  if (runs_usual_forward()) {
    list_kernels(usual, specs);
    if (wide_range) list_kernels(*wide_range, specs);
    if (indexes) specs.push_back(spec_of(kIndexConfig));
    if (checks_pages) specs.push_back(spec_of(kCheckPagesConfig));
  }
  if (packs_mask) specs.push_back(spec_of(kPackMaskConfig));
  if (copies) {
    for (const CopyConfig& config : kCopyConfigs) specs.push_back(spec_of(config));
  }
  return specs;
}

}  // namespace rapt::cuda
