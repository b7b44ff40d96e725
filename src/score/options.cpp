// The score options of a call, as a program. Each is one function here, and `describe` gives their
// order.
#include <algorithm>
#include <cmath>
#include <limits>

#include "core/operand_table.hpp"
#include "core/signature.hpp"
#include "score/mod.hpp"

namespace rapt::score {
namespace {

constexpr double kLargest = std::numeric_limits<float>::max();

struct Call {
  const AttentionInputs& inputs;
  const AttentionOptions& options;
  double scale;
};

Expression softcap(const Call& call, const Expression& score) {
  if (!call.options.softcap) return score;
  const double value = *call.options.softcap;
  if (!(value >= std::numeric_limits<float>::min() && value <= kLargest &&
        std::abs(call.scale / value) <= kLargest)) {
    bad_value("softcap is ", value, ", but must be a positive, finite float32, or None for no cap");
  }
  const Expression cap = score.graph->scalar(value);
  return tanh(score / cap) * cap;
}

Expression alibi(const Call& call, const Expression& score) {
  if (!call.inputs.alibi_slopes) return score;
  const Expression distance = abs(score.graph->distance());
  return score - distance * score.graph->captured(captured_index(row_of("alibi_slopes")));
}

}  // namespace

void describe(const AttentionInputs& inputs, const AttentionOptions& options, Problem& problem) {
  const Call call{inputs, options, options.scale.value_or(1 / std::sqrt(problem.head_dim))};
  if (!(std::abs(call.scale) <= kLargest)) {
    bad_value("scale is ", call.scale, ", but must be a finite float32");
  }
  Graph before_bias(call.scale);
  Graph after_bias(std::nullopt);
  Graph::finish(softcap(call, before_bias.score()),
                apply(options.score_mod, alibi(call, after_bias.score()), problem), problem);
  problem.program.is_custom = !options.score_mod.code.empty();
  problem.score.scale = static_cast<float>(call.scale);
}

}  // namespace rapt::score
