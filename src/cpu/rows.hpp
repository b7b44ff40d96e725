// The CPU kernels of softmax and the norms, as their scheduler calls them.
#pragma once

#include "core/row_backend.hpp"
#include "cpu/isa.hpp"

namespace rapt::cpu {

/// A run of rows for one thread. Each array holds a row of floats, padded to a cache line.
struct RowTask {
  const RowProblem& problem;
  const RowOperands& operands;
  i64 begin = 0;
  i64 end = 0;
  float* scratch[4] = {};
  const float* weight = nullptr;  ///< Ones, if there is none.
  const float* bias = nullptr;    ///< Zeros, if there is none.
  float* weight_sums = nullptr;   ///< Both are added to, or both are null.
  float* bias_sums = nullptr;
};

template <Isa>
void rows_forward(const RowTask& task);

template <Isa>
void rows_backward(const RowTask& task);

}  // namespace rapt::cpu
