// What the core asks of a back end for `rotary`.
#pragma once

#include <cstddef>
#include <optional>

#include <rapt/tensor.hpp>

#include "rules/rotary.hpp"

namespace rapt {

/// Shapes, types and options: all that the size of the workspace may depend on.
struct RotaryProblem {
  Device device;
  RowRule rule;
  Scalar type = Scalar::float32;
  Scalar table_type = Scalar::float32;
  std::optional<Scalar> weight;
  bool interleaved = false;
  bool normalises = false;
  /// A backward pass without a norm is not one of these, but a forward pass with negated angles.
  bool norm_backward = false;
  bool weight_gradient = false;
};

/// A validated call. It may have no rows.
struct RotaryCall {
  RotaryProblem problem;
  RotaryTables tables{};
  RowOperands operands{};
  RowTensor dweight{};
};

namespace cpu {
void rotary(const RotaryCall& call, const Context& context);
}  // namespace cpu

namespace cuda {
std::size_t rotary_workspace_bytes(const RotaryProblem& problem);
void rotary(const RotaryCall& call, const Context& context);
}  // namespace cuda

}  // namespace rapt
