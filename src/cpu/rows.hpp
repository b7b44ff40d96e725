// The kernels that work a row at a time: softmax, the norms, and conversion to and from floats.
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

/// A row of `count` elements that lie `stride` apart.
struct Elements {
  void* first;
  Scalar type;
  i64 stride;
  int count;

  /// The row of `tensor` that starts at element `offset`.
  static Elements of(const Strided& tensor, i64 offset, int count) {
    return {tensor.at<char>(offset * bytes_of(tensor.type)), tensor.type, tensor.column, count};
  }
};

struct RowKernels {
  void (*forward)(const RowTask& task);
  void (*backward)(const RowTask& task);
  void (*load_floats)(Elements from, float* to);  ///< Pads `to` with zeros to whole vectors.
  void (*store_floats)(const float* from, Elements to);
};

template <Isa>
RowKernels row_kernels_for();
/// Those of the active instruction set.
RowKernels row_kernels();

}  // namespace rapt::cpu
