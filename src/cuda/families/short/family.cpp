#include "cuda/attention/short.hpp"

#include "cuda/attention/passes.hpp"
#include "cuda/plan/scores.hpp"

namespace rapt::cuda {
namespace {

few_keys::KeyParts take_parts(Call& call, const Strided& sum, Shape shape, int splits) {
  shape.columns = padded_columns(shape.columns);
  return {call.take<float>(splits * shape.elements()), shape, sum};
}

using BackwardPass = ShortPass<few_keys::BackwardConfig>;
using few_keys::BiasSums;

Strided take_bias_sums(Call& call, const Problem& problem, const BackwardPass& pass) {
  if (pass.kernel.bias_sums == BiasSums::none) return {};
  if (pass.kernel.bias_sums == BiasSums::in_registers) {
    return {call.take<float>(i64{pass.shares.blocks()} * problem.q.rows * problem.k.rows)};
  }
  const auto& first = problem.bias[0];
  Shape shape = problem.bias.at(first && first->gradient ? 0 : 1).value_or(BiasSpec{}).shape;
  shape.rows = ceil_div(problem.q.rows, pass.kernel.queries());
  shape.columns = pass.kernel.queries() * pass.kernel.keys();
  auto* const sums = call.take<float>(shape.elements());
  call.clear(sums, shape.elements() * sizeof(float));
  return contiguous(sums, shape, Scalar::float32);
}

void finish_bias_gradient(Call& call, const Problem& problem, const BackwardPass& pass,
                          const Strided& sums, const Shape& shape, const Strided& gradient) {
  if (pass.kernel.bias_sums == BiasSums::in_l2) {
    call.launch(kGatherBiasConfig,
                few_keys::GatherBiasParams{sums, gradient, shape, problem.q.rows},
                ceil_div(shape.elements(), few_keys::GatherBiasConfig::kThreads));
    return;
  }
  sum_parts(call, {.parts = sums.at<float>(0),
                   .count = static_cast<int>(pass.shares.blocks() / shape.matrices()),
                   .part_stride = shape.elements(),
                   .element_stride = 1,
                   .sum = gradient,
                   .shape = shape});
}

template <class Params, class Config>
Params common_params(Call& call, const Problem& problem, const ShortChoice& choice,
                     const ShortPass<Config>& pass, const Operands& operands, Inputs& inputs) {
  Params params{};
  inputs.bind(pass.kernel, params);
  params.schedule = pass.schedule;
  params.schedule.shape = Schedules(call, problem, operands).common_sequence();
  params.shares = pass.shares;
  params.early_blocks = pass.early_blocks;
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
  call.launch(pass.kernel, params, pass.shares.blocks());
  return params.limits;
}

LengthLimits run_short_backward(Call& call, const Problem& problem, const ShortChoice& choice,
                                const Operands& operands, Inputs& inputs, const Strided& out,
                                const GradientOperands& gradients) {
  if (!choice.backward) return {};
  const auto& pass = *choice.backward;
  const few_keys::BackwardConfig& kernel = pass.kernel;
  auto params =
      common_params<few_keys::BackwardParams>(call, problem, choice, pass, operands, inputs);
  if (operands.saved == nullptr) {
    params.out = out;
    params.lse = operands.lse;
  }
  params.dlse = gradients.dlse;
  params.dq = gradients.dq;

  const int splits = pass.schedule.tiles;
  if (kernel.split) {
    const Shapes shapes(problem);
    params.dk_parts = take_parts(call, gradients.dk, shapes.k, splits);
    params.dv_parts = take_parts(call, gradients.dv, shapes.v, splits);
  } else {
    params.dk.layout = gradients.dk;
    params.dv.layout = gradients.dv;
    map_source(call, params.dk, kernel.head_dim, kernel.k_tile());
    map_source(call, params.dv, kernel.value_dim, kernel.v_tile());
  }
  params.bias_sums = take_bias_sums(call, problem, pass);
  call.launch(kernel, params, pass.shares.blocks());
  if (kernel.split) {
    call.launch(choice.sum_splits,
                few_keys::SumSplitsParams{{params.dk_parts, params.dv_parts}, splits},
                ceil_div(params.dk_parts.pieces() + params.dv_parts.pieces(),
                         few_keys::SumSplitsConfig::kThreads));
  }
  for (int which = 0; which < 2; ++which) {
    const auto& bias = problem.bias.at(which);
    if (!bias || !bias->gradient) continue;
    finish_bias_gradient(call, problem, pass, params.bias_sums, bias->shape,
                         gradients.dbias.at(which));
  }
  return params.limits;
}

}  // namespace rapt::cuda
