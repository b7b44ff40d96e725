// Launches `rotary` as plan/rotary.hpp lays it out.
#include "cuda/plan/rotary.hpp"

#include "cuda/kernels/rows/rotary_config.hpp"
#include "cuda/launch/on_device.hpp"

namespace rapt::cuda {

std::size_t rotary_workspace_bytes(const RotaryProblem& problem) {
  return plan_rotary(problem, limits_of(problem.device.index)).workspace_bytes();
}

void rotary(const RotaryCall& rotary, const Context& context) {
  const int device = rotary.problem.device.index;
  const RowRule& rule = rotary.problem.rule;
  const DeviceLimits limits = limits_of(device);
  const RowsPlan plan = plan_rotary(rotary.problem, limits);
  launch_on(device, context, plan.workspace_bytes(), [&](Call& call, std::byte* workspace) {
    float* const sums = plan.workspace_bytes() > 0 ? reinterpret_cast<float*>(workspace) : nullptr;
    RotaryParams params{.rows = {.rule = rule, .operands = rotary.operands, .groups = plan.groups},
                        .tables = rotary.tables,
                        .status = call.status()};
    params.rows.weight_sums = sums;
    call.launch(fit_to_call(plan.main, rotary, limits), params, {.blocks = plan.groups.blocks()});
    if (!rotary.problem.weight_gradient) return;

    ColumnSumsParams total{.groups = static_cast<int>(plan.groups.blocks()), .width = rule.width};
    total.gradients[0] = {sums, rotary.dweight};
    call.launch(kColumnSums, total, ceil_div(rule.width, ColumnSumsConfig::kColumns));
  });
}

}  // namespace rapt::cuda
