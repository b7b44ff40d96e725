// With n the normalised input and g = dy * weight:
//
//   dx = (g - mean(g) - n * mean(g * n)) / deviation,   dweight = sum(dy * n),   dbias = sum(dy)
//
// where the means run along a row (RMS norm drops mean(g)) and the sums down a column. See walk.cuh
// for the skeleton. A thread meets the same columns in all its rows and keeps their sums in
// registers. At the end each block writes one row of sums, and column_sums.cu adds those up. Every
// step has a fixed order, so the gradients repeat bit for bit.
#include "cuda/kernels/rows/walk.cuh"

namespace rapt::cuda {
namespace {

using Columns = float[kPackets][kPacketColumns];

struct Projections {
  float on_normalised = 0;
  float on_ones = 0;

  [[nodiscard]] RAPT_INLINE Projections then(const Projections& other) const {
    return {on_normalised + other.on_normalised, on_ones + other.on_ones};
  }
};

RAPT_INLINE float normalised(const RowInputs& inputs, const Parameters& parameters, int p, int e) {
  const float value = inputs.values.at(p, e);
  if constexpr (kConfig.from_output) {
    const float weight = parameters.weight(p, e);
    return fabsf(weight) < kLeastWeight ? 0.0F : (value - parameters.bias(p, e)) * ptx::rcp(weight);
  } else {
    return rapt::normalised<kConfig.centred>(value, inputs.statistics);
  }
}

/// Adds up the teams of this block, whose phases may differ, and writes the block's row of `sums`.
RAPT_INLINE void write_sums(const Columns& own, float* sums, const RowsParams& params,
                            const Seat& seat) {
  constexpr int kColumns = kConfig.segment_columns();
  static_assert(!kConfig.sums_columns() || kTeams * kColumns * 4 <= kDepth * kConfig.stage_bytes());
  const u32 table = ptx::dynamic_shared() + kConfig.ring_at();

  __syncthreads();
  for_each_element([&](int p, int e) {
    if (e % 4 != 0) return;
    const int index = seat.team * kColumns + (p * kLanes + seat.lane) * kPacketColumns + e;
    ptx::st_shared_v4(table + 4 * index, ptx::words_from(own[p] + e));
  });
  __syncthreads();

  // A single team covers the columns of its own frame. Several cover the whole row, each of them.
  const auto phase = [&](int team) {
    return phase_of(params, row_at(params, seat.first_turn() + team));
  };
  const int first = kTeams == 1 ? seat.segment * kColumns - phase(0) : 0;
  for (int i = threadIdx.x; i < kColumns && first + i < params.rule.width; i += kThreads) {
    float sum = 0;
#pragma unroll 8
    for (int team = 0; team < kTeams; ++team) {
      const int index = team * kColumns + i + (kTeams == 1 ? 0 : phase(team));
      sum += __uint_as_float(ptx::ld_shared(table + 4 * index));
    }
    if (first + i >= 0) sums[static_cast<i64>(seat.group) * params.rule.width + first + i] = sum;
  }
}

}  // namespace

RAPT_ROWS_KERNEL rapt_norm_backward(const __grid_constant__ RowsParams params) {
  const Seat seat(params);
  Team<Projections> team(params, seat);
  Parameters parameters(params, seat);
  Columns dweight = {};
  Columns dbias = {};

  for_each_row(params, seat, [&](const Frame& frame, const RowInputs& inputs) {
    parameters.prepare(params.operands, frame);
    Projections own;
    for_each_element([&](int p, int e) {
      if (!frame.sees(p, e)) return;
      const float dy = inputs.dy.at(p, e);
      const float n = normalised(inputs, parameters, p, e);
      const float g = dy * parameters.weight(p, e);
      own.on_normalised += g * n;
      if (kConfig.centred) own.on_ones += g;
      dweight[p][e] += dy * n;
      dbias[p][e] += dy;
    });

    const Projections row = team.merge(own, frame);
    if (!kWritesResults) return;
    const float share = ptx::rcp(static_cast<float>(params.rule.width));
    store_result(params.operands.result, frame, [&](int p, int e) {
      float g = inputs.dy.at(p, e) * parameters.weight(p, e);
      if (kConfig.centred) g -= row.on_ones * share;
      g -= normalised(inputs, parameters, p, e) * (row.on_normalised * share);
      return g * inputs.statistics.inverse_deviation;
    });
  });

  if (kConfig.sums_columns()) ptx::launch_dependents();
  if (kConfig.weight_gradient) write_sums(dweight, params.weight_sums, params, seat);
  if (kConfig.bias_gradient) write_sums(dbias, params.bias_sums, params, seat);
}

}  // namespace rapt::cuda
