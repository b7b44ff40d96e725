// Evaluates a mask function with the interpreter of score programs, for one instruction set.
#include "cpu/block_mask.hpp"
#include "cpu/kernels/score_program.hpp"

namespace rapt::cpu {

using namespace RAPT_ISA;

/// Calls `use(interpreter, first query, keys)` after each run over a part of these scores. Lanes
/// past the last query repeat it.
static void interpret(const MaskProblem& problem, i64 matrix, Range queries, Range keys, auto use) {
  const int heads = problem.builder.shape().heads;
  const Sequence sequence{.index = static_cast<int>(matrix / heads)};
  ScoreInterpreter interpreter(problem.function.nodes, 0, problem.result());
  for (int query = queries.begin; query < queries.end; query += kLanes) {
    const Ints own = lane_numbers() + query;
    const ScoreLeaves leaves{problem.operands, sequence, Ints{} + static_cast<int>(matrix % heads),
                             own < queries.end ? own : Ints{} + (queries.end - 1)};
    for (int key = keys.begin; key < keys.end; key += interpreter.most_keys()) {
      const Range part = keys.intersect({key, key + interpreter.most_keys()});
      interpreter.run({}, part, leaves, /*in_place=*/false);
      use(interpreter, query, part);
    }
  }
}

static Interval lane_of(const float* vector, ScoreType type, int lane) {
  if (type == ScoreType::float32) return Interval::of(type, vector[lane]);
  if (type == ScoreType::int32) return Interval::of(type, read<int>(vector + lane));
  return Interval::of(type, static_cast<double>(read<i64>(vector + 2 * lane)));
}

template <>
[[gnu::flatten]] void summarise_entry<kIsa>(const MaskProblem& problem, i64 matrix, MaskSide side,
                                            int entry) {
  const Range own = problem.builder.positions(side, entry);
  const bool by_key = side == kKeySide;
  Interval* const summary = problem.builder.summary(matrix, side, entry);
  for (int slot = 0; slot < problem.slots.count[side]; ++slot) summary[slot] = Interval::nothing();
  interpret(problem, matrix, by_key ? Range{0, 1} : own, by_key ? own : Range{0, 1},
            [&](const ScoreInterpreter& interpreter, int /*query*/, Range keys) {
              for (int index = 0; index <= problem.result(); ++index) {
                const ScoreNode node = problem.function.nodes[index];
                const int slot = problem.slots.of_node[index];
                if (slot == ScoreNode::kNone || side_of(node) != side) continue;
                const Matrix values = interpreter.values(index);
                for (int i = 0; i < (by_key ? keys.size() : kLanes); ++i) {
                  summary[slot] = summary[slot].join(
                      lane_of(values[by_key ? i : 0], node.type, by_key ? 0 : i));
                }
              }
            });
}

template <>
[[gnu::flatten]] EntryOutcomes evaluate_entry<kIsa>(const MaskProblem& problem, i64 matrix,
                                                    Range queries, Range keys) {
  EntryOutcomes found;
  interpret(problem, matrix, queries, keys,
            [&](const ScoreInterpreter& interpreter, int query, Range part) {
              const Matrix outcomes = interpreter.values(problem.result());
              for (int first = 0; first < part.size(); first += 32) {
                Words shown{};
                Words bad{};
                for (int key = first; key < min(first + 32, part.size()); ++key) {
                  const auto outcome = read<Ints>(outcomes[key]);
                  shown = outcome == int{kShown} ? shown | 1U << key % 32 : shown;
                  bad = outcome == int{kDoubtful} ? bad | 1U << key % 32 : bad;
                }
                const int shift = part.begin - keys.begin + first;
                for (int lane = 0; lane < kLanes; ++lane) {
                  found.shown[query - queries.begin + lane] |= u64{shown[lane]} << shift;
                  found.bad[query - queries.begin + lane] |= u64{bad[lane]} << shift;
                }
              }
            });
  return found;
}

}  // namespace rapt::cpu
