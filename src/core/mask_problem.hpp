// A validated block mask, as the back ends see it.
#pragma once

#include "core/problem.hpp"
#include "rules/fingerprint.hpp"
#include "rules/mask_builder.hpp"

namespace rapt {

struct MaskProblem {
  MaskBuilder builder;
  /// The mask function is the `after_bias` of its program. Only that, its tables and the device are
  /// set.
  Problem function;
  Operands operands;  ///< Only its scalars and tables are set.
  SummarySlots slots;
  Fingerprint fingerprint;

  [[nodiscard]] bool has_function() const { return !function.program.is_identity(); }
  [[nodiscard]] int result() const { return function.program.after_bias.value; }
  [[nodiscard]] bool has_tiles() const { return has_function() || !builder.lists.fill_entries(); }
  [[nodiscard]] i64 summary_count() const {
    return builder.shape().matrices() * builder.summary_pitch();
  }
};

namespace score {
/// Makes `mask` the program of `problem`, with a `MaskOutcome` as its result.
void describe_mask(const ScoreMod& mask, Problem& problem);
}  // namespace score

}  // namespace rapt
