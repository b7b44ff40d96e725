// What a problem's causal rule and window mean for its plan.
#pragma once

#include "core/problem.hpp"

namespace rapt::cuda {

/// How many rows of the other side this many neighbouring rows can meet, if that side has `most`.
inline int band_reach(const Problem& problem, int rows, int most) {
  return static_cast<int>(min<i64>(problem.band.left + problem.band.right + rows, most));
}

/// Whether position hides any key, so that tiles differ in their work.
inline bool is_banded(const Problem& problem) {
  return problem.band.left != Band::kOpen || problem.band.right != Band::kOpen;
}

/// Whether position hides only later keys, so that the visible scores form a triangle.
inline bool is_triangular(const Problem& problem) {
  return problem.band.left == Band::kOpen && problem.band.right != Band::kOpen;
}

}  // namespace rapt::cuda
