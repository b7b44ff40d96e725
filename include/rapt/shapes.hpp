// The sizes of attention's results, from the shapes of its inputs alone.
//
// A `Shape` is `Extents`, or any container with `[]` and `push_back` whose sizes support +, * and
// integer division. Nothing here branches on a size, so a compiler's symbolic sizes will do. The
// shapes are not validated, and must have at least three axes.
#pragma once

#include <iterator>
#include <ranges>

namespace rapt {

/// That of q, with the head size of v.
template <class Shape>
Shape attention_out_shape(Shape q, const Shape& v) {
  q[std::ranges::distance(q) - 1] = v[std::ranges::distance(v) - 1];
  return q;
}

/// (..., H, Sq), or (H, T) for packed queries. `heads_first` is whether the layout is `bhsd`.
template <class Shape>
Shape attention_lse_shape(const Shape& q, bool heads_first) {
  const int batch_axes = static_cast<int>(std::ranges::distance(q)) - 3;
  heads_first = heads_first && batch_axes > 0;  // Packed queries are (T, H, D) in either layout.
  Shape lse;  // NOLINTNEXTLINE(performance-inefficient-vector-operation): `Extents` cannot reserve.
  for (int axis = 0; axis < batch_axes; ++axis) lse.push_back(q[axis]);
  lse.push_back(q[batch_axes + (heads_first ? 0 : 1)]);
  lse.push_back(q[batch_axes + (heads_first ? 1 : 0)]);
  return lse;
}

/// The size of a 16-bit output's residual: a byte for each element, in rows that are padded to 16.
template <class Shape>
auto residual_bytes(const Shape& out) {
  const int last = static_cast<int>(std::ranges::distance(out)) - 1;
  std::ranges::range_value_t<Shape> bytes = (out[last] + 15) / 16 * 16;
  for (int axis = 0; axis < last; ++axis) bytes = bytes * out[axis];
  return bytes;
}

/// A bound on `AttentionPlan::saved_bytes` on any device, from the shape of the output. It is a
/// multiple of 16, so that buffers of this size stay aligned when they are stacked.
template <class Shape>
auto most_saved_bytes(const Shape& out, bool is_float32) {
  const int last = static_cast<int>(std::ranges::distance(out)) - 1;
  // Three floats for each row, and a byte for each element of a 16-bit output, padded to 16.
  std::ranges::range_value_t<Shape> bytes = 12;
  if (!is_float32) bytes = bytes + (out[last] + 15) / 16 * 16;
  for (int axis = 0; axis < last; ++axis) bytes = bytes * out[axis];
  return (bytes / 16 + 17) * 16;
}

/// What `packed_mask_bytes` returns: for each matrix, a bit for each score in blocks of 16 x 16,
/// and a byte for each block of 64 x 64.
template <class Shape>
constexpr auto packed_mask_size(const Shape& mask) {
  const int rows = static_cast<int>(std::ranges::distance(mask)) - 2;
  const auto blocks = [&](int side) {
    return ((mask[rows] + (side - 1)) / side) * ((mask[rows + 1] + (side - 1)) / side);
  };
  auto bytes = blocks(16) * 32 + blocks(64);
  for (int axis = 0; axis < rows; ++axis) bytes = bytes * mask[axis];
  return bytes;
}

}  // namespace rapt
