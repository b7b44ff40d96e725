#pragma once

#include <random>
#include <span>
#include <vector>

#include <rapt/tensor.hpp>

#include "memory.hpp"

/// A contiguous tensor of floats, in any of Rapt's float types, on any device.
class Array {
 public:
  /// Every element starts as NaN, so that one left unwritten fails the check.
  Array(rapt::Device device, rapt::DType dtype, const rapt::Extents& shape);

  void fill_normal(std::mt19937& random);
  [[nodiscard]] std::vector<float> values() const;
  [[nodiscard]] rapt::View view() const { return {memory_.buffer().data, dtype_, shape_}; }

 private:
  void assign(std::span<const float> values);

  rapt::DType dtype_;
  rapt::Extents shape_;
  std::size_t size_;
  Memory memory_;
};
