// Attention and its gradients by the textbook formulas, in double precision.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <rapt/tensor.hpp>

#include "batch.hpp"

/// A result, each element of which is a sum. Rounding its terms moves an element in proportion to
/// the root of their summed squares, which therefore sets that element's tolerance.
struct Expected {
  explicit Expected(std::size_t size) : values(size), squares(size) {}

  std::vector<double> values;
  std::vector<double> squares;

  /// The largest ratio of an element's error to its tolerance: at most 1 if `actual` is right.
  [[nodiscard]] double worst_error(std::span<const float> actual, rapt::DType dtype) const;
};

using Tensors = std::map<std::string, std::vector<float>>;

/// From "q", "k" and "v", gives "out". If there is a "dout", also "dq", "dk" and "dv".
std::map<std::string, Expected> reference_attention(const Batch& batch, const Tensors& tensors);
