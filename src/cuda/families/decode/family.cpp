#include "cuda/attention/decode.hpp"

namespace rapt::cuda {

void run_decode(Call& call, const Problem& problem, const DecodeChoice& choice,
                const Operands& operands, const Inputs& inputs, const RowResults& results) {
  decode::Params params{.division = choice.division,
                        .heads = problem.heads,
                        .group = problem.group(),
                        .value_dim = choice.kernel.value_dim,
                        .cuts_per_warp = choice.cuts_per_warp,
                        .status = call.status(),
                        .batch = operands.batch,
                        .q = inputs.q(),
                        .k = inputs.k(),
                        .v = inputs.v(),
                        .pages = operands.pages,
                        .out = results.out,
                        .residual = results.residual,
                        .lse = results.lse,
                        .descale = {operands.descale[0], operands.descale[1], operands.descale[2]},
                        .scores = inputs.scores()};
  const i64 rows = params.part_row(choice.division.slots(problem.sequences()), 0, 0);
  params.parts = {.cuts = call.take<decode::Cut>(choice.division.cuts(problem.sequences())),
                  .weights = call.take<decode::Weight>(rows),
                  .values = call.take<float>(rows * params.value_dim)};
  call.launch(choice.kernel, params, choice.blocks);
  if (choice.merge) call.launch(*choice.merge, params, choice.merge_blocks);
}

}  // namespace rapt::cuda
