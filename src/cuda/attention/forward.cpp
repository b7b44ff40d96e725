#include "cuda/attention/decode.hpp"
#include "cuda/attention/inputs.hpp"
#include "cuda/attention/passes.hpp"
#include "cuda/attention/saved.hpp"
#include "cuda/attention/short.hpp"

namespace rapt::cuda {

void run_forward(Call& call, const Problem& problem, const AttentionChoice& choice,
                 const Operands& operands) {
  Inputs inputs(call, problem, operands, {});
  ForwardParams params{};
  params.results.out = call.output(operands.out, Shapes(problem).out);
  params.results.lse = operands.lse;
  Saved(problem).locate(operands.saved, params.results);

  if (choice.decode) run_decode(call, problem, *choice.decode, operands, inputs, params.results);
  inputs.for_each_set(choice, [&](const KernelSet& set) {
    const LengthLimits done =
        run_short_forward(call, problem, choice.few_keys, operands, inputs, params.results);
    if (!choice.runs_usual_forward()) return;
    const ForwardChoice& forward =
        operands.lse.present && set.forward_with_lse ? *set.forward_with_lse : set.forward;
    params.schedule = Schedules(call, problem, operands, done).of_queries(forward.work);
    std::visit(
        [&](const auto& config) {
          inputs.bind(config, params);
          for (int block = 0; block < forward.column_blocks; ++block) {
            if (block > 0 && forward.work.claims) call.clear(params.schedule.claimed, sizeof(int));
            params.column_block = block;
            call.launch(config, params, forward.work.blocks);
          }
        },
        forward.kernel);
  });
  call.finish();
}

}  // namespace rapt::cuda
