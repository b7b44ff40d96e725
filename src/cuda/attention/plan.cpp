#include "cuda/attention/plan.hpp"

#include <algorithm>

#include "cuda/plan/grid.hpp"
#include "cuda/families/hopper/forward/plan.hpp"
#include "cuda/families/portable/plan.hpp"
#include "cuda/plan/scores.hpp"
#include "cuda/plan/tail.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda {
namespace {

template <class Config>
ForwardChoice plan_forward(const Config& config, const Problem& problem,
                           const DeviceLimits& limits) {
  const Grid grid = grid_of(config, limits);
  constexpr bool kHopper = std::same_as<Config, hopper::ForwardConfig>;
  ForwardChoice choice{config, query_work(problem, limits, config.queries(), grid, kHopper)};
  if constexpr (kHopper) {
    if (config.splits()) choice.tail = plan_tail(problem, limits, grid, choice.work);
    choice.merge.type = problem.type;
    choice.order = hopper::key_order(problem);
    if (config.reads_lengths) {
      choice.work.schedule.heads = problem.kv_heads;
      choice.work.table_entries = 0;
      choice.work.claims = false;
    }
  }
  choice.column_blocks = padded_columns(problem.value_dim) / config.value_dim;
  if constexpr (kIsPortable<Config>) choice.column_blocks = config.chunks(config.value_dim);
  return choice;
}

std::optional<ForwardChoice> hopper_forward(const Problem& problem, const DeviceLimits& limits,
                                            int planes, bool takes_all) {
  const auto plan = [&](const auto& config) {
    return config ? std::optional(plan_forward(*config, problem, limits)) : std::nullopt;
  };
  const hopper::Kernels kernels = hopper::kernels_for(problem, limits, planes);
  if (kernels == hopper::Kernels::usual)
    return plan(hopper::forward_config(problem, limits, takes_all));
  if (!hopper::runs_on(limits) || problem.paging || problem.kv_type == Scalar::float8_e4m3)
    return {};
  if (planes == 2) return plan(hopper::float32_forward_config(problem, limits));
  if (kernels != hopper::Kernels::wide) return {};
  return plan_forward(hopper::wide_config(problem, limits, hopper::WideConfig::Result::out),
                      problem, limits);
}

/// Unless its forward kernel `takes_all` the sequences, another has some of them.
KernelSet choose_set(const Problem& problem, const DeviceLimits& limits, int planes,
                     bool takes_all) {
  const auto portable_forward = [&] {
    return plan_forward(portable::forward_config(problem, limits, planes), problem, limits);
  };
  const auto on_hopper = hopper_forward(problem, limits, planes, takes_all);
  KernelSet set{.planes = planes,
                .splits = {{{padded_columns(problem.head_dim), planes},
                            {padded_columns(problem.value_dim), planes}}},
                .forward = on_hopper ? *on_hopper : portable_forward()};
  // fp8 products sum q . k in 14 bits. The output does not show that, but the LSE would.
  if (on_hopper && problem.type == Scalar::float8_e4m3) set.forward_with_lse = portable_forward();
  if (problem.training) set.backward = choose_backward(problem, limits, planes);
  return set;
}

void list_kernels(const ForwardChoice& forward, std::vector<KernelSpec>& specs) {
  std::visit([&](const auto& config) { specs.push_back(spec_of(config)); }, forward.kernel);
  if (forward.tail.split()) specs.push_back(spec_of(forward.merge));
  if (forward.tail.sorted()) specs.push_back(spec_of(kSortTailConfig));
}

void list_kernels(const KernelSet& set, bool runs_forward, std::vector<KernelSpec>& specs) {
  if (runs_forward) list_kernels(set.forward, specs);
  if (runs_forward && set.forward_with_lse) list_kernels(*set.forward_with_lse, specs);
  if (set.backward) cuda::list_kernels(*set.backward, specs);
  if (set.planes == 1) return;
  for (const SplitConfig& config : set.splits) specs.push_back(spec_of(config));
}

}  // namespace

AttentionChoice choose_attention(const Problem& problem, const DeviceLimits& limits) {
  // Which set runs depends on every value in the batch, so repeatable bits need the one that can
  // take them all.
  const int planes = problem.type != Scalar::float32 ? 1 : problem.deterministic ? 3 : 2;
  AttentionChoice choice{.decode = choose_decode(problem, limits),
                         .packs_mask = problem.mask && !problem.mask_is_packed};
  if (!choice.decode) choice.few_keys = choose_short(problem, limits);
  choice.usual = choose_set(problem, limits, planes, !choice.decode && !choice.few_keys.forward);
  if (planes == 2) choice.wide_range = choose_set(problem, limits, 3, /*takes_all=*/true);

  ForwardChoice& forward = choice.usual.forward;
  // Where both kernels split the keys, Hopper's is the faster once its slabs are over half full.
  if (forward.tail.split() && problem.q.rows > hopper::kSlabRows / 2) choice.decode.reset();
  if (choice.decode) {
    forward.work.fewest_rows = choice.decode->division.most_queries + 1;
    if (auto& other = choice.usual.forward_with_lse)
      other->work.fewest_rows = forward.work.fewest_rows;
  }
  if (choice.few_keys.does_all_backward()) choice.usual.backward.reset();
  choice.checks_pages = problem.paging && choice.runs_usual_forward();
  choice.indexes =
      (choice.runs_usual_forward() && !forward.tail.sorted() && forward.work.is_indexed()) ||
      (choice.usual.backward && (problem.ragged() || choice.usual.backward->dq_work.claims));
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
  list_kernels(usual, runs_usual_forward(), specs);
  if (wide_range) list_kernels(*wide_range, true, specs);
  if (indexes) specs.push_back(spec_of(kIndexConfig));
  if (checks_pages) specs.push_back(spec_of(kCheckPagesConfig));
  if (packs_mask) specs.push_back(spec_of(kPackMaskConfig));
  if (copies) {
    for (const CopyConfig& config : kCopyConfigs) specs.push_back(spec_of(config));
  }
  return specs;
}

}  // namespace rapt::cuda
