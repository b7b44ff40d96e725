// The memory in which a main backward kernel sums the gradient of a bias, and its rounding.
#pragma once

#include <optional>

#include "cuda/attention/schedules.hpp"
#include "cuda/kernels/gradient_params.hpp"

namespace rapt::cuda {

class SummedBias {
 public:
  /// Queues the clearing of the sums, which no launch can overlap. Without `which`, there are none.
  SummedBias(const BackwardCall& backward, std::optional<int> which) : call_(backward.call) {
    if (!which) return;
    const Shape shape = backward.problem.bias.at(*which).value_or(BiasSpec{}).shape;
    Shape fragments = shape;
    fragments.rows = ceil_div(shape.columns, BiasSums::kSide) * kFragmentsInTile;
    fragments.columns = ceil_div(shape.rows, BiasSums::kSide);
    const i64 count = countable(fragments.elements());
    const Strided strides = contiguous(nullptr, fragments, Scalar::float32);
    const BiasSums sums{.data = call_.take<float>(count * BiasSums::kFloats),
                        .outer = static_cast<u32>(strides.outer),
                        .inner = static_cast<u32>(strides.inner),
                        .head = static_cast<u32>(strides.head),
                        .keys = static_cast<u32>(strides.row)};
    call_.clear(sums.data, count * BiasSums::kFloats * sizeof(float));
    params_ = {backward.inputs.guard(), sums, backward.gradients.dbias.at(*which), shape};
    tiles_ = count / kFragmentsInTile;
  }

  [[nodiscard]] const BiasSums& sums() const { return params_.sums; }

  /// Writes the gradient, after the kernel that adds to the sums.
  void finish() const { call_.launch(RoundBiasSumsConfig{}, params_, tiles_); }

 private:
  static constexpr int kFragmentsInTile = BiasSums::kSide / BiasSums::kKeys;

  Call& call_;
  RoundBiasSumsParams params_;
  i64 tiles_ = 0;
};

}  // namespace rapt::cuda
