// The two steps of validation: shapes and options become a `Problem` when a plan is made, and
// views become `Operands` each time it runs.
#pragma once

#include <rapt/attention.hpp>

#include "core/operand_table.hpp"
#include "core/problem.hpp"

namespace rapt {

/// A validated problem, with the shapes and types that its views must have.
struct Signature {
  Signature(const AttentionInputs& inputs, const AttentionOptions& given);

  AttentionOptions options;
  AttentionInputs planned;  ///< Only shapes, types and presence count.
  Problem problem;
  BatchLayout batch;  ///< Without its tensors.
  View out;           ///< Only its shape and type count.
  Extents lse_shape;
  bool query_heads_first = false;  ///< Whether its head axis comes before its sequence axis.
  bool key_heads_first = false;

  /// Whether a row of the operand table is left unread and unchecked.
  [[nodiscard]] bool ignores(std::size_t row) const {
    return row == row_of("dropout_key") && !problem.dropout;
  }

  /// Whether it was made with these options, and with inputs of these shapes and types.
  [[nodiscard]] bool matches(const AttentionInputs& inputs, const AttentionOptions& given) const;

  /// `writes_outputs` is false for a backward pass, which only reads `outputs`.
  [[nodiscard]] Operands operands(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                                  bool writes_outputs) const;
  [[nodiscard]] GradientOperands operands(const AttentionGradients& gradients) const;
};

/// The extents of a mask or a bias, which has one or two batch axes.
Shape score_shape(const char* name, const Extents& shape);

void check_mask_type(const View& mask);
void check_contiguous(std::string_view name, const View& view, Access access);

// The two steps for the tensors of a caller's function.
void describe_tables(const AttentionInputs& in, const AttentionOptions& options, Problem& problem);
void read_tables(const AttentionInputs& inputs, const Problem& problem, Operands& operands);

namespace score {
/// Validates the score options, and sets `problem.score` and `problem.program`.
void describe(const AttentionInputs& inputs, const AttentionOptions& options, Problem& problem);
}  // namespace score

}  // namespace rapt
