// A mask function, as a program.
#include "core/check.hpp"
#include "core/mask_problem.hpp"
#include "score/mod.hpp"

namespace rapt::score {

void describe_mask(const ScoreMod& mask, Problem& problem) {
  Graph none(std::nullopt);
  Graph graph(std::nullopt);
  const Expression result = apply(mask, graph.score(), problem);
  const Graph::Term last = graph[result.value];
  if (last.follows_score || (result.fault && graph[*result.fault].follows_score)) {
    bad_value("mask_mod reads the score, but may read only positions and tensors");
  }
  const Expression zero = graph.constant(0);
  // `apply` has converted the result to a float, which changes nothing here.
  const Expression value{&graph, last.op == ScoreOp::cast ? last.a : result.value};
  static_assert(kShown == 0 && kHidden == 1);
  Expression outcome = compare(ScoreOp::equal, value, zero);
  if (result.fault) {
    outcome = where(compare(ScoreOp::less, {&graph, *result.fault}, zero),
                    graph.constant(kDoubtful), outcome);
  }
  Graph::finish(none.score(), outcome, problem);
  problem.program.is_custom = true;
}

}  // namespace rapt::score
