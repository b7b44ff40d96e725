// The one form in which the back ends see a tensor.
#pragma once

#include "rules/basics.hpp"

namespace rapt {

/// Element types, numbered as the public `DType` is.
enum class Scalar : u8 { boolean, int32, int64, float16, bfloat16, float32, float8_e4m3 };

constexpr int bytes_of(Scalar type) {
  if (type == Scalar::boolean || type == Scalar::float8_e4m3) return 1;
  if (type == Scalar::int64) return 8;
  return type == Scalar::float16 || type == Scalar::bfloat16 ? 2 : 4;
}

/// A position on the two batch axes. A problem with one batch axis has `outer` 0.
struct BatchIndex {
  int outer = 0;
  int inner = 0;
};

/// Extents on the five canonical axes.
struct Shape {
  int outer = 1;
  int inner = 1;
  int heads = 1;
  int rows = 1;
  int columns = 1;

  [[nodiscard]] constexpr i64 matrices() const { return static_cast<i64>(outer) * inner * heads; }
  [[nodiscard]] constexpr i64 elements() const { return matrices() * rows * columns; }
};

/// A tensor on the canonical axes, with strides in elements. An axis that the tensor lacks, or has
/// with size 1, has stride 0. Broadcasting and packed (varlen) batches need nothing more.
struct Strided {
  void* data = nullptr;
  i64 outer = 0;
  i64 inner = 0;
  i64 head = 0;
  i64 row = 0;
  i64 column = 0;
  Scalar type = Scalar::float32;
  bool present = false;

  [[nodiscard]] constexpr i64 offset(BatchIndex batch, int head_index = 0, i64 row_index = 0,
                                     i64 column_index = 0) const {
    return batch.outer * outer + batch.inner * inner + head_index * head + row_index * row +
           column_index * column;
  }

  template <class T>
  [[nodiscard]] T* at(i64 element) const {
    return static_cast<T*>(data) + element;
  }

  [[nodiscard]] i64 integer(i64 element) const {
    return type == Scalar::int64 ? *at<i64>(element) : *at<int>(element);
  }
};

constexpr Strided contiguous(void* data, const Shape& shape, Scalar type) {
  i64 size = 1;
  const auto stride = [&](int extent) {
    const i64 result = extent == 1 ? 0 : size;
    size *= extent;
    return result;
  };
  Strided tensor{.data = data, .type = type, .present = true};
  tensor.column = stride(shape.columns);
  tensor.row = stride(shape.rows);
  tensor.head = stride(shape.heads);
  tensor.inner = stride(shape.inner);
  tensor.outer = stride(shape.outer);
  return tensor;
}

}  // namespace rapt
