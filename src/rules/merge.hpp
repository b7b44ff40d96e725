// Merging partial results of attention: the arithmetic of one row.
//
//   lse = log(sum_i exp(lse_i))    w_i = exp(lse_i - lse)    out = sum_i w_i out_i
//   dout_i = w_i dout              dlse_i = w_i (dout . out_i - dout . out + dlse)
//
// A back end adds only the loops over a row's columns. Backward takes dout . out as the weighted
// sum of the dout . out_i, so it does not depend on how the output was rounded.
#pragma once

#include "rules/lse.hpp"

namespace rapt {

/// A partial result or the merged one, with its gradients. An LSE's columns are its terms.
struct MergeTensors {
  Strided out;
  Strided lse;
  Strided dout;
  Strided dlse;
  Strided residual;  ///< Of a 16-bit `out`, or absent: see residual.hpp.
};

/// A validated call. Heads and queries are treated alike, so in either layout `head` stands for the
/// outputs' third axis from the end and `row` for the second, so rows go in memory order.
struct Merge {
  Shape shape;
  int partials = 0;
  bool backward = false;
  MergeTensors merged;  ///< Forward has only the results, and backward only the gradients.

  [[nodiscard]] constexpr i64 rows() const { return shape.matrices() * shape.rows; }
};

class MergeRow {
 public:
  MergeRow(const Merge& merge, const MergeTensors* partials, u32 index)
      : merge_(merge), partials_(partials) {
    row_ = divmod(index, merge.shape.rows);
    head_ = divmod(index, merge.shape.heads);
    batch_.inner = divmod(index, merge.shape.inner);
    batch_.outer = static_cast<int>(index);
#pragma unroll 1
    for (int i = 0; i < merge.partials; ++i) {
      const LseTerms lse = lse_of(i);
      any_coarse_ |= lse.is_too_coarse();
      if (is_empty() || lse.known().minus(largest_) > 0) largest_ = lse.known();
    }
#pragma unroll 1
    for (int i = 0; i < merge.partials; ++i) sum_ += natural_exp(log_ratio(i));
    if (any_coarse_) check_rounding();
  }

  /// Where this row starts in `tensor`.
  [[nodiscard]] i64 offset(const Strided& tensor) const {
    return tensor.offset(batch_, head_, row_);
  }

  [[nodiscard]] float weight(int i) const {
    if (is_empty()) return 0;
    return ambiguous_ ? kNan : natural_exp(log_ratio(i)) / sum_;
  }

  /// The merged LSE may overwrite a partial one, so no call of `weight` may follow.
  void store_lse() const {
    const float log_sum = largest_.log_sum + natural_log(sum_);
    LseTerms lse{is_empty() ? -kInfinity : largest_.rounded + (largest_.to_maximum + log_sum)};
    if (is_finite(lse.rounded)) {
      lse.to_maximum = (largest_.rounded - lse.rounded) + largest_.to_maximum;
      lse.log_sum = any_coarse_ ? kNan : log_sum;
    }
    lse.store(at(merge_.merged.lse), merge_.merged.lse.column);
  }

  /// `columns(partial, weight)` writes the row of that partial's `dout`, and returns dout . out_i.
  /// If several threads divide the row, all call this, and one of them `stores_dlses`.
  template <class Columns>
  void backward(bool stores_dlses, Columns columns) const {
    float delta = 0;
#pragma unroll 1
    for (int i = 0; i < merge_.partials; ++i) {
      const float weight_i = weight(i);
      const float dot = columns(partials_[i], weight_i);
      delta += weight_i * dot;
      if (stores_dlses) *at(partials_[i].dlse) = dot;  // Kept there until `delta` is complete.
    }
    const float dlse = merge_.merged.dlse.present ? *at(merge_.merged.dlse) : 0;
#pragma unroll 1
    for (int i = 0; stores_dlses && i < merge_.partials; ++i) {
      const Strided& to = partials_[i].dlse;
      LseTerms{weight(i) * (*at(to) - delta + dlse)}.store(at(to), to.column);
    }
  }

 private:
  /// A partial result whose LSE is this far below another's is lost in a float32 sum.
  static constexpr float kNegligible = 17;

  [[nodiscard]] float* at(const Strided& tensor) const { return tensor.at<float>(offset(tensor)); }
  [[nodiscard]] LseTerms lse_of(int i) const {
    return LseTerms::load(at(partials_[i].lse), partials_[i].lse.column);
  }
  [[nodiscard]] float log_ratio(int i) const { return lse_of(i).known().minus(largest_); }
  /// Whether no partial result has a key.
  [[nodiscard]] bool is_empty() const { return largest_.rounded == -kInfinity; }

  /// A coarse LSE is known only to within its rounding error. If its partial result may count, the
  /// merged log-sum is unknown. If another may count too, so are the weights.
  void check_rounding() {
    const auto error = [&](int i) {
      const LseTerms lse = lse_of(i);
      return lse.is_too_coarse() ? max(lse.rounded, -lse.rounded) * 0x1p-24F : 0;
    };
    float threshold = -kInfinity;
#pragma unroll 1
    for (int i = 0; i < merge_.partials; ++i) {
      threshold = max(threshold, log_ratio(i) - error(i) - kNegligible);
    }
    int counting = 0;
    any_coarse_ = false;
#pragma unroll 1
    for (int i = 0; i < merge_.partials; ++i) {
      const bool counts = log_ratio(i) + error(i) > threshold;
      counting += counts ? 1 : 0;
      any_coarse_ |= counts && error(i) > 0;
    }
    ambiguous_ = any_coarse_ && counting > 1;
  }

  const Merge& merge_;
  const MergeTensors* partials_;
  BatchIndex batch_;
  int head_ = 0;
  int row_ = 0;
  LseTerms largest_{-kInfinity};
  float sum_ = 0;            ///< Of exp(lse_i - largest_).
  bool any_coarse_ = false;  ///< Among the partial results that count.
  bool ambiguous_ = false;
};

}  // namespace rapt
