// What `attention_weights` asks of a back end.
#pragma once

#include <cstddef>

#include "core/problem.hpp"

namespace rapt {

/// A validated call. Its operands have neither values nor an output.
struct WeightsCall {
  const Problem& problem;
  Operands operands;
  Strided weights;
  Shape shape;  ///< Of `weights`.

  /// How many heads each matrix of weights is the mean of.
  [[nodiscard]] int heads_each() const { return problem.heads / shape.heads; }
};

// The weights have at least one element.

namespace cpu {
void attention_weights(const WeightsCall& call, const Context& context);
}  // namespace cpu

namespace cuda {
std::size_t weights_workspace_bytes(const WeightsCall& call);
void attention_weights(const WeightsCall& call, const Context& context);
}  // namespace cuda

}  // namespace rapt
