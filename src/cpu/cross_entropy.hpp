// The kernels of the cross-entropy loss. Each takes one row of logits, as floats.
#pragma once

#include "cpu/isa.hpp"
#include "rules/cross_entropy.hpp"

namespace rapt::cpu {

/// Each array holds a float for each class, padded to a cache line.
struct LossRow {
  const LossRule& rule;
  float* logits;
  float* slopes;         ///< Scratch memory, for backward with a softcap.
  const float* weights;  ///< Null if there are none, or no label smoothing.
};

struct LossKernels {
  /// Leaves the logits as they are after any softcap.
  ClassSums (*sum_classes)(const LossRow& row);
  /// Replaces the logits with their gradient.
  void (*differentiate)(const LossRow& row, const RowGradient& gradient, int target);
};

template <Isa>
LossKernels loss_kernels_for();

}  // namespace rapt::cpu
