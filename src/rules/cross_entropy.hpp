// The cross-entropy of one row, from sums over its classes that a back end takes.
//
// With z the logits after any softcap, t the target, w the class weights, and s the label
// smoothing, the loss of a row of C classes is
//
//   (1 - s) w[t] (lse - z[t])  +  s / C * sum(w (lse - z))  +  z_loss w[t] lse^2.
//
// Each lse - z is taken as (maximum - z) + log(sum), so a large offset in a row costs no accuracy.
#pragma once

#include "rules/floats.hpp"
#include "rules/rows.hpp"

namespace rapt {

struct ClassSums {
  float maximum = 0;
  float sum = 0;  ///< Of exp(z - maximum).
  // Only label smoothing needs these.
  float gaps = 0;  ///< Of w (maximum - z).
  float weights = 0;
};

struct Target {
  enum class Kind : u8 { ignored, counted, bad };
  Kind kind = Kind::ignored;
  int index = 0;
  float weight = 0;
};

/// What forward leaves of a row: its gradient has the term `factor` * exp(z - `maximum`).
struct alignas(8) SavedLoss {
  float maximum = 0;
  float factor = 0;
};

/// A loss and the weight of its targets, of one row or of several.
struct alignas(8) LossTerms {
  float loss = 0;
  float weight = 0;
};

/// Adds up `LossTerms`. There can be too many for a float.
struct LossTotal {
  double loss = 0;
  double weight = 0;

  constexpr void add(const auto& other) {
    loss += other.loss;
    weight += other.weight;
  }
};

/// The derivative of the loss by the z of one row.
struct RowGradient {
  SavedLoss saved;
  float scale = 0;      ///< The derivative by the row's own loss.
  float on_target = 0;  ///< (1 - s) w[t]

  /// From exp(z - maximum). `smoothed` is s / C * w, plus `on_target` at the target.
  template <class F>
  [[nodiscard]] F of(F exponential, F smoothed) const {
    return (exponential * saved.factor - smoothed) * scale;
  }
};

/// All of a call but the logits and their gradient.
struct LossRule {
  RowTensor target;  ///< With one element for each row, as `loss` has.
  RowTensor weight;
  RowTensor loss;  ///< In backward, its gradient. If `reduces`, all rows name one element.
  SavedLoss* saved = nullptr;  ///< One for each row; null in inference.
  float* divisor = nullptr;    ///< Of the sum of the losses; null in inference.
  i64 ignore_index = 0;
  int classes = 0;
  float smoothing = 0;
  float spread = 0;   ///< `smoothing` / `classes`
  float softcap = 0;  ///< 0 for none.
  float inverse_softcap = 0;
  float z_loss = 0;
  bool reduces = false;
  bool averages = false;

  [[nodiscard]] i64 label_of(i64 row) const {
    return Strided{.data = target.data, .type = target.type}.integer(target.rows(row));
  }

  [[nodiscard]] Target target_of(i64 row) const {
    const i64 label = label_of(row);
    if (label == ignore_index) return {};
    if (label < 0 || label >= classes) return {Target::Kind::bad};
    const Strided weights{.data = weight.data, .type = weight.type};
    return {Target::Kind::counted, static_cast<int>(label),
            weight.data == nullptr ? 1 : float_at(weights, label * weight.column)};
  }

  [[nodiscard]] float& loss_at(i64 row) const {
    return static_cast<float*>(loss.data)[loss.rows(row)];
  }

  /// The loss and the gradient of a row that is not counted.
  static constexpr float fill_of(const Target& target) {
    return target.kind == Target::Kind::bad ? kNan : 0;
  }

  /// The loss of a counted row, whose target has the logit `z`. Saves what backward needs.
  [[nodiscard]] float finish_row(i64 row, const Target& of_row, float z, const ClassSums& sums,
                                 float log_sum) const {
    const float on_target = (1 - smoothing) * of_row.weight;
    float value = on_target * ((sums.maximum - z) + log_sum);
    float by_lse = on_target;
    if (smoothing != 0) {
      value += spread * (sums.gaps + sums.weights * log_sum);
      by_lse += spread * sums.weights;
    }
    if (z_loss != 0) {
      const float lse = sums.maximum + log_sum;
      const float half_slope = z_loss * of_row.weight * lse;
      value += half_slope * lse;
      by_lse += 2 * half_slope;
    }
    if (saved != nullptr) saved[row] = {sums.maximum, by_lse / sums.sum};
    return value;
  }

  /// If `reduces`.
  void finish(const LossTotal& total) const {
    loss_at(0) = static_cast<float>(averages ? total.loss / total.weight : total.loss);
    if (divisor != nullptr) *divisor = static_cast<float>(total.weight);
  }

  [[nodiscard]] RowGradient gradient_of(i64 row, const Target& of_row) const {
    return {saved[row], averages ? loss_at(row) / *divisor : loss_at(row),
            (1 - smoothing) * of_row.weight};
  }
};

}  // namespace rapt
