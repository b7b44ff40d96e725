// How `cross_entropy` runs on a GPU: a pure function of the call and the device's limits.
#pragma once

#include "core/cross_entropy_backend.hpp"
#include "cuda/kernels/rows/cross_entropy_config.hpp"
#include "cuda/plan/rows.hpp"

namespace rapt::cuda {

struct LossPlan {
  RowsConfig config;
  RowsParams params;
  unsigned blocks = 0;
};

inline LossPlan plan_cross_entropy(const LossCall& call, const DeviceLimits& limits) {
  const LossRule& rule = call.rule;
  RowsConfig config;
  config.kernel =
      call.backward ? RowKernel::cross_entropy_backward : RowKernel::cross_entropy_forward;
  config.type = call.logits.type;
  config.loss = {.softcap = rule.softcap != 0, .smoothing = rule.smoothing != 0};
  // Without smoothing, only the target's weight is read.
  config.has_weight = config.loss.smoothing && rule.weight.data != nullptr;
  if (config.has_weight) config.weight_type = rule.weight.type;

  RowsParams params{.rule = {.rows = call.rows, .width = rule.classes}};
  params.operands.values = call.logits;
  params.operands.result = call.dlogits;
  params.operands.weight = rule.weight;
  const RowsPlan rows = plan_rows(config, params.rule, limits);
  config = fit_to_layout(rows.main, params.rule, params.operands);

  // In forward one CTA walks a whole row, which saves all-reduces and a launch. In backward a CTA
  // takes enough segments to pay for finding its target, and few enough to keep the last wave
  // short.
  constexpr int kSegmentsPerCta = 4;
  if (call.backward) {
    params.segments = ceil_div(rows.segments, kSegmentsPerCta);
  } else {
    config.pass = RowPass::single;
  }
  return {config, params, rows.groups.blocks() * params.segments};
}

}  // namespace rapt::cuda
