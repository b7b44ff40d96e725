// y = (x - mean) / sqrt(variance + eps) * weight + bias. See walk.cuh for the skeleton.
//
// Each thread measures its elements from one of them, and the exchange merges those moments by
// Chan's formula. A large mean therefore costs no accuracy, and a row needs only one exchange.
// A row whose squares overflow or underflow is measured a second time, scaled.
#include "cuda/kernels/rows/walk.cuh"

namespace rapt::cuda {
namespace {

/// The square of any float16 is a normal float.
constexpr bool kMayLeaveRange = kConfig.type != Scalar::float16;

struct Moments {
  float count = 0;
  float mean = 0;
  float squares = 0;  ///< About the mean.

  [[nodiscard]] RAPT_INLINE Moments then(const Moments& other) const {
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

  [[nodiscard]] RAPT_INLINE Squares then(const Squares& other) const {
    return {squares + other.squares};
  }
  [[nodiscard]] RAPT_INLINE Squares times(float factor) const {
    return {squares * factor * factor};
  }
  [[nodiscard]] RAPT_INLINE float about_zero() const { return squares; }
};

/// A summary of elements that were multiplied by `scale`. Only a row in two passes merges these,
/// since each of its segments chooses a scale without hearing of the others.
template <class Summary>
struct Scaled {
  Summary summary;
  float scale = 0x1p127F;

  [[nodiscard]] RAPT_INLINE Scaled then(const Scaled& other) const {
    const float least = fminf(scale, other.scale);
    return {at(least).then(other.at(least)), least};
  }
  [[nodiscard]] RAPT_INLINE Summary at(float lower) const {
    return summary.times(scale == lower ? 1 : lower * ptx::rcp(scale));
  }
};

RAPT_INLINE Moments measured_from(float pivot, const MainTile& x, float scale, const Frame& frame) {
  float sum = 0;
  float squares = 0;
  for_each_element([&](int p, int e) {
    const float difference = frame.sees(p, e) ? x.at(p, e) * scale - pivot : 0.0F;
    sum += difference;
    squares += difference * difference;
  });
  const auto count = static_cast<float>(frame.seen());
  const float shift = sum * ptx::rcp(fmaxf(count, 1));
  return {count, pivot + shift, squares - shift * sum};
}

/// Of a thread's elements, times `scale`.
RAPT_INLINE auto summarise(const MainTile& x, float scale, const Frame& frame) {
  if constexpr (kConfig.centred) {
    // With one of the thread's few elements as the pivot, the mean of a constant row is exact and
    // at most six bits of the squares cancel. Only float32 can tell, and measures again from the
    // mean.
    float pivot = 0;
#pragma unroll
    for (int e = kConfig.varlen ? kPacketColumns - 1 : 0; e >= 0; --e) {
      if (frame.sees(0, e)) pivot = x.at(0, e) * scale;
    }
    const Moments own = measured_from(pivot, x, scale, frame);
    return kConfig.type == Scalar::float32 ? measured_from(own.mean, x, scale, frame) : own;
  } else {
    Squares own;
    for_each_element([&](int p, int e) {
      const float value = x.at(p, e) * scale;
      if (frame.sees(p, e)) own.squares += value * value;
    });
    return own;
  }
}

template <class Summary>
RAPT_INLINE RowStatistics statistics_of(const Summary& row, float scale, const RowRule& rule) {
  const float variance = row.squares * ptx::rcp(static_cast<float>(rule.width));
  if (scale == 1) return {row.mean, rsqrtf(variance + rule.eps)};
  return unscaled_statistics(row.mean, variance, scale, rule.eps,
                             [](float x) { return rsqrtf(x); });
}

/// Every thread of a team, and of a cluster, sees the same first summary. So they agree on whether
/// to merge a second, and teams that share a warp follow any of them that does.
template <class Summary>
RAPT_INLINE RowStatistics measure(Team<Summary>& team, const MainTile& x, const Frame& frame,
                                  const RowRule& rule) {
  const Summary first = team.merge(summarise(x, 1, frame), frame);
  RowStatistics row = statistics_of(first, 1, rule);
  const float scale = measuring_scale(first.about_zero(), rule.eps);
  if (kMayLeaveRange && ptx::any(scale != 1)) [[unlikely]] {
    const Summary second = team.merge(summarise(x.again(), scale, frame), frame);
    if (scale != 1) row = statistics_of(second, scale, rule);
  }
  return row;
}

/// For a row in two passes. A segment's second summary overwrites its first.
template <class Summary>
RAPT_INLINE RowStatistics measure(Team<Scaled<Summary>>& team, const MainTile& x,
                                  const Frame& frame, const RowRule& rule) {
  const Scaled<Summary> first = team.merge({summarise(x, 1, frame), 1}, frame);
  if constexpr (kMayLeaveRange && kConfig.pass == RowPass::summarise) {
    const float scale = measuring_scale(first.summary.about_zero(), rule.eps);
    if (ptx::any(scale != 1)) team.merge({summarise(x.again(), scale, frame), scale}, frame);
  }
  return statistics_of(first.summary, first.scale, rule);
}

template <class Summary>
RAPT_INLINE void normalise(const RowsParams& params) {
  const RowOperands& operands = params.operands;
  const Seat seat(params);
  Team<Summary> team(params, seat);
  Parameters parameters(params, seat);

  for_each_row(params, seat, [&](const Frame& frame, const RowInputs& inputs) {
    const RowStatistics row = measure(team, inputs.values, frame, params.rule);
    if (!kWritesResults) return;
    if (operands.statistics != nullptr && frame.first <= 0 && frame.width > 0) {
      operands.statistics[frame.row] = row;
    }
    parameters.prepare(operands, frame);
    const MainTile x = inputs.values.again();
    store_result(operands.result, frame, [&](int p, int e) {
      const float scaled = normalised<kConfig.centred>(x.at(p, e), row) * parameters.weight(p, e);
      return kConfig.has_bias ? scaled + parameters.bias(p, e) : scaled;
    });
  });
}

}  // namespace

RAPT_ROWS_KERNEL rapt_norm_forward(const __grid_constant__ RowsParams params) {
  using Summary = decltype(summarise({}, 1, Frame(params, Seat(params), 0)));
  if constexpr (kConfig.pass == RowPass::whole) {
    normalise<Summary>(params);
  } else {
    normalise<Scaled<Summary>>(params);
  }
}

}  // namespace rapt::cuda
