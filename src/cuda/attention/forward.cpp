#include "cuda/attention/decode.hpp"
#include "cuda/attention/float32_output.hpp"
#include "cuda/attention/inputs.hpp"
#include "cuda/attention/passes.hpp"
#include "cuda/attention/saved.hpp"
#include "cuda/attention/short.hpp"

namespace rapt::cuda {
namespace {

/// `params` comes with its results.
void run_items(Call& call, const ForwardChoice& forward, Schedules schedules, Inputs& inputs,
               ForwardParams& params) {
  std::visit([&](const auto& config) { inputs.stage_bias_for(config); }, forward.kernel);
  Tail& tail = params.tail = forward.tail;
  params.schedule = tail.sorted()
                        ? schedules.of_queries(forward.work, inputs.scores().mask_cells, tail)
                        : schedules.of_queries(forward.work);
  params.order = forward.order;
  const int warps = forward.work.tile_rows / Tail::kPartRows;
  std::visit(
      [&](const auto& config) {
        inputs.bind(config, params);
        if (tail.split()) {
          tail.results = call.take<char>(i64{tail.items} * tail.parts * warps *
                                         Tail::warp_bytes(config.value_dim));
        }
        for (int block = 0; block < forward.column_blocks; ++block) {
          if (block > 0 && forward.work.claims) call.clear(params.schedule.claimed, sizeof(int));
          params.column_block = block;
          call.launch(config, params, forward.work.blocks);
        }
        if (!tail.split()) return;
        const int pieces = warps * ceil_div(config.value_dim, MergePartsConfig::kColumns);
        call.launch(forward.merge, MergePartsParams{tail, params.results, config.value_dim, warps},
                    ceil_div(tail.items * pieces, MergePartsConfig::kWarps));
      },
      forward.kernel);
}

}  // namespace

RowResults repeat_forward(Call& call, const Problem& problem, const ForwardChoice& forward,
                          const Operands& operands, const Inputs& all_inputs) {
  Inputs inputs = all_inputs.only_for(TooWide::kOnlyDout);
  Shape shape = Shapes(problem).out;
  shape.columns = padded_columns(shape.columns);
  const Saved saved(problem);
  ForwardParams params{};
  params.results.out = contiguous(call.take<float>(shape.elements()), shape, Scalar::float32);
  saved.locate(call.take<std::byte>(static_cast<i64>(saved.bytes())), params.results);
  params.batch = operands.batch;
  params.status = call.status();
  run_items(call, forward, Schedules(call, problem, operands), inputs, params);
  return params.results;
}

void run_forward(Call& call, const Problem& problem, const AttentionChoice& choice,
                 const Operands& operands) {
  Inputs inputs(call, problem, operands, {});
  StagedOutputs outputs(call);
  ForwardParams params{};
  const Shape shape = Shapes(problem).out;
  std::optional<Float32Output> float32_output;
  if (operands.out.type == problem.out_type()) {
    params.results.out = outputs.add(operands.out, shape);
  } else {
    float32_output.emplace(call, problem.out_type(), operands.out, shape, params.results);
  }
  params.results.lse = operands.lse;
  params.batch = operands.batch;
  params.status = call.status();
  if (choice.saves()) Saved(problem).locate(operands.saved, params.results);

  if (choice.decode) run_decode(call, problem, *choice.decode, operands, inputs, params.results);
  inputs.for_each_set(choice, [&](const KernelSet& set) {
    const LengthLimits done =
        run_short_forward(call, problem, choice.few_keys, operands, inputs, params.results);
    if (!choice.runs_usual_forward()) return;
    const bool other = operands.lse.present && set.forward_with_lse;
    run_items(call, other ? *set.forward_with_lse : set.forward,
              Schedules(call, problem, operands, done), inputs, params);
  });
  outputs.copy_back();
  if (float32_output) float32_output->write();
}

}  // namespace rapt::cuda
