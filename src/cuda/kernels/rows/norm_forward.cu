// y = (x - mean) / sqrt(variance + eps) * weight + bias. See walk.cuh for the skeleton.
//
// Each thread measures its elements from one of them, and the exchange merges those moments by
// Chan's formula. A large mean therefore costs no accuracy, and a row needs only one exchange.
#include "cuda/kernels/rows/walk.cuh"

namespace rapt::cuda {
namespace {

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
};

RAPT_INLINE Moments measured_from(float pivot, const MainTile& x, const Frame& frame) {
  float sum = 0;
  float squares = 0;
  for_each_element([&](int p, int e) {
    const float difference = frame.sees(p, e) ? x.at(p, e) - pivot : 0.0F;
    sum += difference;
    squares += difference * difference;
  });
  const auto count = static_cast<float>(frame.seen());
  const float shift = sum * ptx::rcp(fmaxf(count, 1));
  return {count, pivot + shift, squares - shift * sum};
}

RAPT_INLINE Moments summarise(const MainTile& x, const Frame& frame, Moments /*kind*/) {
  // With one of the thread's few elements as the pivot, the mean of a constant row is exact and at
  // most six bits of the squares cancel. Only float32 can tell, and measures again from the mean.
  float pivot = 0;
#pragma unroll
  for (int e = kConfig.ragged ? kPacketColumns - 1 : 0; e >= 0; --e) {
    if (frame.sees(0, e)) pivot = x.at(0, e);
  }
  const Moments own = measured_from(pivot, x, frame);
  return kConfig.type == Scalar::float32 ? measured_from(own.mean, x, frame) : own;
}

RAPT_INLINE Sum summarise(const MainTile& x, const Frame& frame, Sum own) {
  for_each_element([&](int p, int e) {
    if (frame.sees(p, e)) own.value += x.at(p, e) * x.at(p, e);
  });
  return own;
}

RAPT_INLINE RowStatistics statistics_of(const Moments& row, const RowRule& rule) {
  return {row.mean, rsqrtf(row.squares * ptx::rcp(static_cast<float>(rule.width)) + rule.eps)};
}

RAPT_INLINE RowStatistics statistics_of(const Sum& row, const RowRule& rule) {
  return statistics_of(Moments{.squares = row.value}, rule);
}

template <class Summary>
RAPT_INLINE void normalise(const RowsParams& params) {
  const RowOperands& operands = params.operands;
  const Seat seat(params);
  Team<Summary> team(params, seat);
  Parameters parameters(params, seat);

  for_each_row(params, seat, [&](const Frame& frame, const RowInputs& inputs) {
    const RowStatistics row =
        statistics_of(team.merge(summarise(inputs.values, frame, Summary{}), frame), params.rule);
    if (!kWritesResults) return;
    if (operands.statistics != nullptr && frame.first <= 0 && frame.width > 0) {
      operands.statistics[frame.row] = row;
    }
    parameters.prepare(operands, frame);
    const MainTile x = inputs.values.again();
    store_result(operands.result, frame, [&](int p, int e) {
      const float scaled =
          (x.at(p, e) - row.mean) * row.inverse_deviation * parameters.weight(p, e);
      return kConfig.has_bias ? scaled + parameters.bias(p, e) : scaled;
    });
  });
}

}  // namespace

RAPT_ROWS_KERNEL rapt_norm_forward(const __grid_constant__ RowsParams params) {
  if constexpr (kConfig.centred) {
    normalise<Moments>(params);
  } else {
    normalise<Sum>(params);
  }
}

}  // namespace rapt::cuda
