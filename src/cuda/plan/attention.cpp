#include "cuda/plan/attention.hpp"

#include <algorithm>
#include <concepts>

#include "cuda/plan/hopper.hpp"
#include "cuda/plan/portable.hpp"
#include "cuda/plan/scores.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda {
namespace {

template <class Config>
constexpr bool kIsPortable = std::derived_from<Config, portable::Tiling>;

template <class Config>
Grid grid_of(const Config& config, const DeviceLimits& limits) {
  if (config.shared_bytes() > limits.shared_bytes) {
    throw Error(Error::Kind::unsupported,
                "attention: this problem needs " + std::to_string(config.shared_bytes()) +
                    " bytes of shared memory for each block, and the GPU has " +
                    std::to_string(limits.shared_bytes));
  }
  if constexpr (kIsPortable<Config>) {
    return {limits.multiprocessors * portable::blocks_per_sm(config, limits), false};
  } else {
    return {limits.multiprocessors * config.groups.blocks_per_sm(), true};
  }
}

template <class Config>
ForwardChoice plan_forward(const Config& config, const Problem& problem,
                           const DeviceLimits& limits) {
  ForwardChoice choice{config,
                       query_work(problem, limits, config.queries(), grid_of(config, limits))};
  if constexpr (kIsPortable<Config>) choice.column_blocks = config.chunks(config.value_dim);
  return choice;
}

template <class Config>
BiasGradientChoice plan_bias_gradient(const Config& config, const Shape& bias,
                                      const Problem& problem, const DeviceLimits& limits) {
  const Grid grid = grid_of(config, limits);
  const BiasGradientWork work =
      bias_gradient_work(problem, bias, config.queries(), config.keys(), grid.resident);
  return {.kernel = config,
          .work = work,
          .parts = work.chunks * (bias.rows == 1 ? config.queries() / 16 : 1),
          .blocks = grid.blocks_for(work.items())};
}

/// All but the kernels that `config` leaves their work to.
template <class Config>
BackwardChoice plan_backward(Config config, const Problem& problem, const DeviceLimits& limits) {
  const Grid grid = grid_of(config, limits);
  BackwardChoice choice{.prepare = {.value_dim = config.value_dim,

                                    .keys = config.keys(),
                                    .type = problem.type,
                                    .mask = config.scores.mask,
                                    .dropout = config.scores.dropout,
                                    .sinks = problem.has_sinks},
                        .prepare_work = prepare_work(problem),
                        .query_tiles = number_tiles(problem, problem.q, QueryRecord::kQueries),
                        .key_tiles = number_tiles(problem, problem.k, config.keys())};
  if constexpr (!std::same_as<Config, hopper::WideConfig>) {
    choice.splits = backward_splits(problem, config.queries(), config.keys(), grid.resident);
    config.split = choice.splits > 1;
    choice.dq_counters = config.dq_counters();
    choice.dq_floats = problem.k.rows > config.keys() ? config.dq_floats() : 0;
    if (!config.makes_dv) choice.dv_kernel = dv_config(config, limits);
  }
  if constexpr (kIsPortable<Config>) choice.column_blocks = config.chunks();
  choice.kernel = config;
  choice.work = key_work(problem, limits, config.keys(), choice.splits, grid);
  return choice;
}

BackwardChoice plan_wide_backward(const Problem& problem, const DeviceLimits& limits) {
  using Result = hopper::WideConfig::Result;
  BackwardChoice choice =
      plan_backward(hopper::wide_config(problem, limits, Result::dk), problem, limits);
  choice.dv_kernel = hopper::wide_config(problem, limits, Result::dv);
  const hopper::WideConfig dq = hopper::wide_config(problem, limits, Result::dq);
  choice.dq_kernel = dq;
  choice.dq_work = query_work(problem, limits, dq.queries(), grid_of(dq, limits));
  return choice;
}

KernelSet choose_set(const Problem& problem, const DeviceLimits& limits, int planes) {
  const int widest = widest_head(problem);
  const bool on_hopper = hopper::runs_on(limits) && planes == 1 && widest <= hopper::kWidestHead;
  const bool tuned = on_hopper && !hopper::needs_wide_kernels(problem);
  KernelSet set{.planes = planes,
                .splits = {{{padded_columns(problem.head_dim), planes},
                            {padded_columns(problem.value_dim), planes}}}};
  if (tuned) {
    set.forward = plan_forward(hopper::forward_config(problem, limits), problem, limits);
  } else if (on_hopper) {
    set.forward = plan_forward(
        hopper::wide_config(problem, limits, hopper::WideConfig::Result::out), problem, limits);
  } else if (const auto config = hopper::runs_on(limits) && planes == 2
                                     ? hopper::float32_forward_config(problem, limits)
                                     : std::nullopt) {
    set.forward = plan_forward(*config, problem, limits);
  } else {
    set.forward = plan_forward(portable::forward_config(problem, limits, planes), problem, limits);
  }
  if (!problem.training) return set;

  BackwardChoice& backward = set.backward.emplace(
      tuned ? plan_backward(hopper::backward_config(problem, limits), problem, limits)
      : on_hopper
          ? plan_wide_backward(problem, limits)
          : plan_backward(portable::backward_config(problem, limits, planes), problem, limits));
  for (int which = 0; which < 2; ++which) {
    const auto& bias = problem.bias.at(which);
    if (!bias || !bias->gradient) continue;
    backward.bias.at(which) =
        tuned ? plan_bias_gradient(hopper::bias_gradient_config(problem, limits, which),
                                   bias->shape, problem, limits)
              : plan_bias_gradient(portable::bias_gradient_config(problem, planes), bias->shape,
                                   problem, limits);
  }
  return set;
}

void list_kernels(const KernelSet& set, std::vector<KernelSpec>& specs) {
  const auto add = [&](const auto& config) { specs.push_back(spec_of(config)); };
  std::visit(add, set.forward.kernel);
  if (set.planes > 1) std::ranges::for_each(set.splits, add);
  if (!set.backward) return;
  const BackwardChoice& backward = *set.backward;
  std::visit(add, backward.kernel);
  if (backward.dv_kernel) std::visit(add, *backward.dv_kernel);
  if (backward.dq_kernel) add(*backward.dq_kernel);
  add(backward.prepare);
  for (const auto& bias : backward.bias) {
    if (bias) std::visit(add, bias->kernel);
  }
  if (backward.bias[0] || backward.bias[1] || backward.prepare.sinks) {
    add(kSumFewParts);
    add(kSumManyParts);
  }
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
