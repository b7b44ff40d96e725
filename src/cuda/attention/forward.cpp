#include "cuda/attention/inputs.hpp"
#include "cuda/attention/passes.hpp"

namespace rapt::cuda {

void run_forward(Call& call, const Problem& problem, const AttentionChoice& choice,
                 const Operands& operands) {
  const auto& [config, work] = choice.forward;
  hopper::ForwardParams params{};
  Inputs(call, problem, operands).bind(config, params);
  params.results.out = call.output(operands.out, Shapes(problem).out);
  params.results.lse = operands.lse;
  Saved(problem).locate(operands.saved, params.results);
  params.group = problem.group();

  IndexParams index{};
  params.schedule = place_schedule(call, work, common_sequence(problem, operands), index.queries);
  if (choice.indexes) {
    if (work.claims) params.schedule.claimed = index.claimed = call.take<int>(1);
    index.batch = operands.batch;
    index.status = call.status();
    call.launch(kIndexConfig, index, 1);
  }
  call.launch(config, params, work.blocks);
  call.finish();
}

}  // namespace rapt::cuda
