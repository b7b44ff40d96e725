// Launches `cross_entropy` as plan/cross_entropy.hpp lays it out.
#include "cuda/plan/cross_entropy.hpp"

#include "cuda/launch/on_device.hpp"

namespace rapt::cuda {
namespace {

/// The CTAs of the first of two launches that add up the losses. 0 if one launch does.
i64 first_sum_blocks(i64 rows) {
  return rows > SumLossesConfig::kTermsPerCta ? ceil_div(rows, SumLossesConfig::kTermsPerCta) : 0;
}

}  // namespace

// The workspace holds the totals of those CTAs, and then the terms of the rows.
std::size_t cross_entropy_workspace_bytes(i64 rows) {
  return first_sum_blocks(rows) * sizeof(LossTotal) + rows * sizeof(LossTerms);
}

void cross_entropy(const LossCall& loss, const Context& context) {
  const int device = loss.device.index;
  const LossPlan plan = plan_cross_entropy(loss, limits_of(device));
  const bool sums = loss.rule.reduces && !loss.backward;
  const std::size_t bytes = sums ? cross_entropy_workspace_bytes(loss.rows) : 0;
  launch_on(device, context, bytes, [&](Call& call, std::byte* workspace) {
    const i64 blocks = first_sum_blocks(loss.rows);
    auto* const totals = reinterpret_cast<LossTotal*>(workspace);
    auto* const terms = bytes > 0 ? reinterpret_cast<LossTerms*>(totals + blocks) : nullptr;
    LossParams params{plan.params, loss.rule, terms, call.status()};
    call.launch(plan.config, params, {.blocks = plan.blocks});
    if (!sums) return;

    SumLossesParams last{.rule = loss.rule, .terms = terms, .count = loss.rows};
    if (blocks > 0) {
      SumLossesParams first = last;
      first.totals = totals;
      call.launch(SumLossesConfig{}, first, blocks);
      last = {.rule = loss.rule, .earlier = totals, .count = blocks};
    }
    call.launch(SumLossesConfig{}, last, 1);
  });
}

}  // namespace rapt::cuda
