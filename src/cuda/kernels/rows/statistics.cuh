// The mean and deviation of a row, for the norms.
//
// Each thread takes the moments of its elements about one of them, and the all-reduce combines
// those by Chan's formula. A large mean therefore costs no accuracy, and a row needs only one
// all-reduce. If its squares overflow or underflow, the row is scaled and reduced a second time.
#pragma once

#include "cuda/kernels/rows/mainloop.cuh"

namespace rapt::cuda {

/// The square of any float16 is a normal float.
constexpr bool kMayLeaveRange = kConfig.type != Scalar::float16;

/// What is normalised: x, or x + residual.
using Measured = RowFragment<kConfig.has_addend ? kSumType : Values::kType>;

struct Moments {
  float count = 0;
  float mean = 0;
  float squares = 0;  ///< About the mean.

  [[nodiscard]] RAPT_INLINE Moments combine(const Moments& other) const {
    const float total = count + other.count;
    const float gap = other.mean - mean;
    const float pull = gap * (other.count * ptx::rcp(fmaxf(total, 1)));
    return {total, mean + pull, squares + other.squares + pull * count * gap};
  }
  [[nodiscard]] RAPT_INLINE Moments times(float factor) const {
    return {count, mean * factor, squares * factor * factor};
  }
  [[nodiscard]] RAPT_INLINE float about_zero() const { return squares + mean * mean * count; }
};

/// What RMS norm has in place of `Moments`.
struct Squares {
  static constexpr float mean = 0;
  float squares = 0;

  [[nodiscard]] RAPT_INLINE Squares combine(const Squares& other) const {
    return {squares + other.squares};
  }
  [[nodiscard]] RAPT_INLINE Squares times(float factor) const {
    return {squares * factor * factor};
  }
  [[nodiscard]] RAPT_INLINE float about_zero() const { return squares; }
};

/// The partial of elements that were multiplied by `scale`. Only a row in two passes combines
/// these, since each of its segments chooses its scale alone.
template <class Partial>
struct Scaled {
  Partial partial;
  float scale = 0x1p127F;

  [[nodiscard]] RAPT_INLINE Scaled combine(const Scaled& other) const {
    const float least = fminf(scale, other.scale);
    return {at(least).combine(other.at(least)), least};
  }
  [[nodiscard]] RAPT_INLINE Partial at(float lower) const {
    return partial.times(scale == lower ? 1 : lower * ptx::rcp(scale));
  }
};

RAPT_INLINE Moments moments_about(float pivot, const Measured& x, float scale,
                                  const RowSlice& slice) {
  float sum = 0;
  float squares = 0;
  for_each_element([&](int v, int e) {
    const float difference = slice.is_visible(v, e) ? x.at(v, e) * scale - pivot : 0.0F;
    sum += difference;
    squares += difference * difference;
  });
  const auto count = static_cast<float>(slice.visible_count());
  const float shift = sum * ptx::rcp(fmaxf(count, 1));
  return {count, pivot + shift, squares - shift * sum};
}

/// Of a thread's elements, times `scale`.
RAPT_INLINE auto partial_of(const Measured& x, float scale, const RowSlice& slice) {
  if constexpr (kConfig.centred) {
    // With one of the thread's few elements as the pivot, the mean of a constant row is exact and
    // at most six bits of the squares cancel. Only float32 would show that, so it takes the moments
    // again, about the mean.
    float pivot = 0;
#pragma unroll
    for (int e = kConfig.unaligned ? kVectorColumns - 1 : 0; e >= 0; --e) {
      if (slice.is_visible(0, e)) pivot = x.at(0, e) * scale;
    }
    const Moments own = moments_about(pivot, x, scale, slice);
    return kConfig.type == Scalar::float32 ? moments_about(own.mean, x, scale, slice) : own;
  } else {
    Squares own;
    for_each_element([&](int v, int e) {
      const float value = x.at(v, e) * scale;
      if (slice.is_visible(v, e)) own.squares += value * value;
    });
    return own;
  }
}

template <class Partial>
RAPT_INLINE RowStatistics statistics_of(const Partial& row, float scale, const RowRule& rule) {
  const float variance = row.squares * ptx::rcp(static_cast<float>(rule.width));
  if (scale == 1) return {row.mean, rsqrtf(variance + rule.eps)};
  return unscaled_statistics(row.mean, variance, scale, rule.eps,
                             [](float x) { return rsqrtf(x); });
}

/// All threads of a row get the same first result, so they agree on whether to reduce again. Rows
/// that share a warp all do so if any needs to.
template <class Partial>
RAPT_INLINE RowStatistics row_statistics(RowReducer<Partial>& reducer, const Measured& x,
                                         const RowSlice& slice, const RowRule& rule) {
  const Partial first = reducer.all_reduce(partial_of(x, 1, slice), slice);
  RowStatistics row = statistics_of(first, 1, rule);
  const float scale = measuring_scale(first.about_zero(), rule.eps);
  if (kMayLeaveRange && ptx::any(scale != 1)) [[unlikely]] {
    const Partial second = reducer.all_reduce(partial_of(x.opaque(), scale, slice), slice);
    if (scale != 1) row = statistics_of(second, scale, rule);
  }
  return row;
}

/// For a row in two passes. A segment's second partial overwrites its first.
template <class Partial>
RAPT_INLINE RowStatistics row_statistics(RowReducer<Scaled<Partial>>& reducer, const Measured& x,
                                         const RowSlice& slice, const RowRule& rule) {
  const auto first = reducer.all_reduce({partial_of(x, 1, slice), 1}, slice);
  if constexpr (kMayLeaveRange && kConfig.pass == RowPass::reduce) {
    const float scale = measuring_scale(first.partial.about_zero(), rule.eps);
    if (ptx::any(scale != 1)) {
      reducer.all_reduce({partial_of(x.opaque(), scale, slice), scale}, slice);
    }
  }
  return statistics_of(first.partial, first.scale, rule);
}

}  // namespace rapt::cuda
