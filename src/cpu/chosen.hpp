// The two passes for a call in which each query has a list of keys.
#pragma once

#include "cpu/batch.hpp"

namespace rapt::cpu {

void forward_chosen(const Batch& batch, const Call& call);
/// Writes the gradients of q, k, v and the biases.
void backward_chosen(const Batch& batch, const BackwardCall& call);

}  // namespace rapt::cpu
