// Between plain floats and the caller's elements of any float type, outside the kernels.
#pragma once

#include "cpu/isa.hpp"
#include "rules/strided.hpp"

namespace rapt::cpu {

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

/// Pads `to` with zeros to whole vectors.
void load_floats(Elements from, float* to);
void store_floats(const float* from, Elements to);

// The kernels behind those two.
template <Isa>
void load_floats(Elements from, float* to);
template <Isa>
void store_floats(const float* from, Elements to);

}  // namespace rapt::cpu
