// Checks the memory of a tensor that the caller gives for a result.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <utility>

#include "core/check.hpp"

namespace rapt::python {

/// The addresses from a view's first byte to behind its last. The view has strides.
inline std::pair<std::intptr_t, std::intptr_t> addresses_of(const View& view) {
  const auto size = static_cast<std::int64_t>(size_of(view.dtype));
  auto begin = reinterpret_cast<std::intptr_t>(view.data);
  auto end = begin + size;
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    if (view.shape[axis] == 0) return {};
    (view.strides[axis] < 0 ? begin : end) += (view.shape[axis] - 1) * view.strides[axis] * size;
  }
  return {begin, end};
}

inline void check_apart(const char* name, const View& view, const char* other_name,
                        const View& other) {
  const auto [begin, end] = addresses_of(view);
  const auto [other_begin, other_end] = addresses_of(other);
  if (std::max(begin, other_begin) < std::min(end, other_end)) {
    bad_value(name, " overlaps ", other_name, ", or is interleaved with it, but needs memory of ",
              "its own");
  }
}

/// Each axis must step over all those with smaller strides.
inline void check_elements_apart(const char* name, const View& view) {
  if (addresses_of(view).second == 0) return;
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    const std::int64_t stride = std::abs(view.strides[axis]);
    std::int64_t reach = 0;
    for (int other = 0; other < view.shape.rank(); ++other) {
      const std::int64_t step = std::abs(view.strides[other]);
      if (other != axis && step <= stride) reach += (view.shape[other] - 1) * step;
    }
    if (view.shape[axis] > 1 && stride <= reach) {
      bad_value(name, " has shape ", view.shape, " and strides ", view.strides,
                ", but needs memory of its own for each element");
    }
  }
}

}  // namespace rapt::python
