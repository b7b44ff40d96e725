// What a problem's causal rule and window mean for its plan.
#pragma once

#include "core/problem.hpp"

namespace rapt::cuda {

/// How many rows of the other side, which has `most`, the band lets `rows` adjacent rows see.
inline int band_reach(const Problem& problem, int rows, int most) {
  return static_cast<int>(min<i64>(problem.band.left + problem.band.right + rows, most));
}

/// Whether the problem is causal or windowed, so that tiles differ in their work.
inline bool is_banded(const Problem& problem) {
  return problem.band.left != Band::kOpen || problem.band.right != Band::kOpen;
}

/// Whether the band is bounded only on the right, so that the visible scores form a triangle.
inline bool is_triangular(const Problem& problem) {
  return problem.band.left == Band::kOpen && problem.band.right != Band::kOpen;
}

}  // namespace rapt::cuda
