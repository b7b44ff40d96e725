#pragma once

#include "cpu/batch.hpp"

namespace rapt::cpu {

/// Runs all the tasks of a backward pass, and writes out the gradient of one bias or of both.
void run_with_bias_gradient(const Batch& batch, const BackwardCall& call);

}  // namespace rapt::cpu
