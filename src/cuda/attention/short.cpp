#include "cuda/attention/short.hpp"

#include "cuda/attention/passes.hpp"
#include "cuda/plan/scores.hpp"

namespace rapt::cuda {
namespace {

/// Takes room for `count` partial sums of dK or dV, and says how to add them up.
SumPartsParams take_parts(Call& call, const Strided& sum, Shape shape, int count, Strided& parts) {
  shape.columns = padded_columns(shape.columns);
  auto* const data = call.take<float>(count * shape.elements());
  parts = contiguous(data, shape, Scalar::float32);
  return {.parts = data,
          .count = count,
          .part_stride = shape.elements(),
          .element_stride = 1,
          .sum = sum,
          .shape = shape};
}

template <class Params, class Config>
Params common_params(Call& call, const Problem& problem, const ShortChoice& choice,
                     const ShortPass<Config>& pass, const Operands& operands, Inputs& inputs) {
  Params params{};
  inputs.bind(pass.kernel, params);
  params.schedule = pass.schedule;
  params.schedule.shape = Schedules(call, problem, operands).common_sequence();
  params.batch = operands.batch;
  params.limits = choice.only.value_or(LengthLimits{});
  return params;
}

}  // namespace

LengthLimits run_short_forward(Call& call, const Problem& problem, const ShortChoice& choice,
                               const Operands& operands, Inputs& inputs,
                               const RowResults& results) {
  if (!choice.forward) return {};
  const auto& pass = *choice.forward;
  auto params =
      common_params<few_keys::ForwardParams>(call, problem, choice, pass, operands, inputs);
  params.results = choice.saves ? results : RowResults{.out = results.out, .lse = results.lse};
  call.launch(pass.kernel, params, pass.blocks);
  return params.limits;
}

LengthLimits run_short_backward(Call& call, const Problem& problem, const ShortChoice& choice,
                                const Operands& operands, Inputs& inputs, const Strided& out,
                                const GradientOperands& gradients) {
  if (!choice.backward) return {};
  const auto& [kernel, schedule, blocks] = *choice.backward;
  auto params = common_params<few_keys::BackwardParams>(call, problem, choice, *choice.backward,
                                                        operands, inputs);
  if (operands.saved == nullptr) {
    params.out = out;
    params.lse = operands.lse;
  }
  params.dlse = gradients.dlse;
  params.dq = gradients.dq;

  std::array<SumPartsParams, 2> sums;
  if (kernel.split) {
    const Shapes shapes(problem);
    sums = {take_parts(call, gradients.dk, shapes.k, schedule.tiles, params.dk.layout),
            take_parts(call, gradients.dv, shapes.v, schedule.tiles, params.dv.layout)};
    params.dk_part_stride = sums[0].part_stride;
    params.dv_part_stride = sums[1].part_stride;
  } else {
    params.dk.layout = gradients.dk;
    params.dv.layout = gradients.dv;
    call.map(params.dk, kernel.head_dim, kernel.k_tile());
    call.map(params.dv, kernel.value_dim, kernel.v_tile());
  }
  if (kernel.bias_gradient) {
    params.bias_parts = call.take<float>(i64{blocks} * problem.q.rows * problem.k.rows);
    for (int which = 0; which < 2; ++which) {
      const auto& bias = problem.bias.at(which);
      if (!bias || !bias->gradient) continue;
      sums.at(which) = {.parts = params.bias_parts,
                        .count = static_cast<int>(blocks / bias->shape.matrices()),
                        .part_stride = bias->shape.elements(),
                        .element_stride = 1,
                        .sum = gradients.dbias.at(which),
                        .shape = bias->shape};
    }
  }
  call.launch(kernel, params, blocks);
  for (const SumPartsParams& sum : sums) {
    if (sum.count > 0) sum_parts(call, sum);
  }
  return params.limits;
}

}  // namespace rapt::cuda
