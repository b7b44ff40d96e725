// From a caller's view to the rows that the back ends see.
#pragma once

#include <cmath>
#include <string_view>

#include "core/check.hpp"
#include "rules/rows.hpp"

namespace rapt {

/// `shape` without its last `count` axes.
inline Extents leading_axes(const Extents& shape, int count) {
  return Extents(std::span(shape.begin(), max(shape.rank() - count, 0)));
}

inline i64 element_count(const Extents& shape) {
  i64 count = 1;
  for (const i64 size : shape) count *= size;
  return count;
}

/// A view with these checked `strides`. Its last `inner_axes` lie within a row, and the others are
/// broadcast to `rows`.
inline RowTensor row_tensor(const View& view, const Extents& strides, const Extents& rows,
                            int inner_axes) {
  const auto stride = [&](int axis) { return -axis <= strides.rank() ? strides[axis] : 0; };
  RowTensor tensor{.data = view.data,
                   .rows = {},
                   .column = inner_axes > 0 ? stride(-1) : 0,
                   .type = scalar_of(view.dtype)};
  for (int axis = -1; axis >= -rows.rank(); --axis) {
    tensor.rows.add_axis(rows[axis], stride(axis - inner_axes));
  }
  return tensor;
}

/// Checks the view's data and strides too.
inline RowTensor row_tensor(std::string_view name, const View& view, Access access,
                            const Extents& rows, int inner_axes = 1) {
  return row_tensor(view, checked_strides(name, view, access), rows, inner_axes);
}

/// An option in float32, where it must be finite and not negative.
inline float non_negative(std::string_view name, double value) {
  if (!std::isfinite(static_cast<float>(value)) || value < 0) {
    bad_value(name, " is ", value, ", but must be finite and not negative");
  }
  return static_cast<float>(value);
}

}  // namespace rapt
