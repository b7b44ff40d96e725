// The sums and the gradient of one row of the cross-entropy loss, which stays in the cache.
#include "cpu/cross_entropy.hpp"

#include <limits>

#include "cpu/kernels/exponential.hpp"
#include "cpu/kernels/row_view.hpp"

namespace rapt::cpu {
namespace RAPT_ISA {
namespace {

/// Both directions store the capped logits before they use them, so both round them alike.
template <bool kKeepsSlopes>
void apply_softcap(const LossRow& row) {
  const float cap = row.rule.softcap;
  const float inverse = row.rule.inverse_softcap;
  if (cap == 0) return;
  Columns{0, row.rule.classes}.each([&](int column, auto /*count*/) {
    const Floats t = tanh(load(row.logits + column) * inverse);
    store(row.logits + column, t * cap);
    if constexpr (kKeepsSlopes) store(row.slopes + column, 1.0F - t * t);
  });
}

ClassSums sum_classes(const LossRow& row) {
  apply_softcap<false>(row);
  const Columns all{0, row.rule.classes};
  const float* const z = row.logits;
  const float* const weights = row.weights;

  Floats top = splat(std::numeric_limits<float>::lowest());
  all.each([&](int column, auto count) {
    top = lanewise_max(first_lanes(load(z + column), count, -kInfinity), top);
  });
  const float maximum = reduce(top, [](Floats a, Floats b) { return lanewise_max(a, b); });
  const float sum = all.sum(
      [&](int column, auto /*count*/) { return exp2((load(z + column) - maximum) * kLog2E); });
  if (row.rule.smoothing == 0) return {maximum, sum};

  const auto weight = [&](int column, auto /*count*/) {
    return weights == nullptr ? splat(1) : load(weights + column);
  };
  const float gaps = all.sum(
      [&](int column, auto count) { return weight(column, count) * (maximum - load(z + column)); });
  return {maximum, sum, gaps, all.sum(weight)};
}

void differentiate(const LossRow& row, const RowGradient& of_row, int target) {
  apply_softcap<true>(row);
  const RowGradient gradient = of_row;
  float* const z = row.logits;
  const float* const weights = row.weights;
  const float* const slopes = row.rule.softcap == 0 ? nullptr : row.slopes;
  const float spread = row.rule.spread;
  Columns{0, row.rule.classes}.each([&](int column, auto /*count*/) {
    Floats smoothed = weights == nullptr ? splat(spread) : load(weights + column) * spread;
    smoothed += lane_numbers() == target - column ? splat(gradient.on_target) : Floats{};
    const Floats dz =
        gradient.of(exp2((load(z + column) - gradient.saved.maximum) * kLog2E), smoothed);
    store(z + column, slopes == nullptr ? dz : dz * load(slopes + column));
  });
}

}  // namespace
}  // namespace RAPT_ISA

template <>
LossKernels loss_kernels_for<RAPT_ISA::kIsa>() {
  return {RAPT_ISA::sum_classes, RAPT_ISA::differentiate};
}

}  // namespace rapt::cpu
