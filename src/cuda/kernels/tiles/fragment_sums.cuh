// Sums a warp's fragment along its rows, columns or diagonals, in a fixed order.
//
// Each sum ends in one lane. A lane calls `use(index, sum)` a fixed number of times, with a sum of
// 0 where it has none.
#pragma once

#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda {

template <int kCount>
struct PartialSums {
  float of[kCount];

  /// Adds those of two lanes, with a shuffle for every two. The `odd` lane keeps the odd ones, and
  /// its `partner` the even ones.
  [[nodiscard]] RAPT_INLINE auto halved(bool odd, int partner) const {
    PartialSums<ceil_div(kCount, 2)> kept;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float first = of[i];
      const float second = i + 1 < kCount ? of[min(i + 1, kCount - 1)] : 0;
      kept.of[i / 2] = (odd ? second : first) + ptx::shfl(odd ? first : second, partner);
    }
    return kept;
  }
};

/// A lane's own part of each of its two rows.
template <int kCount>
RAPT_INLINE PartialSums<2> own_row_sums(const float (&values)[kCount]) {
  float sums[4] = {values[0], values[1], values[2], values[3]};
#pragma unroll
  for (int i = 4; i < kCount; ++i) sums[i % 4] += values[i];
  return {{sums[0] + sums[1], sums[2] + sums[3]}};
}

template <int kCount, class Use>
RAPT_INLINE void sum_whole(const float (&values)[kCount], int lane, Use use) {
  const PartialSums<2> rows = own_row_sums(values);
  const float sum = sum_down_column(sum_across_row(rows.of[0] + rows.of[1]));
  use(0, lane == 0 ? sum : 0);
}

template <int kCount, class Use>
RAPT_INLINE void sum_rows(const float (&values)[kCount], int lane, Use use) {
  const float half = own_row_sums(values).halved((lane & 1) != 0, lane ^ 1).of[0];
  const float sum = half + ptx::shfl_xor(half, 2);
  use(lane_row(lane) + lane % 2 * 8, (lane & 2) == 0 ? sum : 0);
}

template <int kCount, class Use>
RAPT_INLINE void sum_columns(const float (&values)[kCount], int lane, Use use) {
  PartialSums<kCount / 2> own;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i)
    own.of[i] = values[i / 2 * 4 + i % 2] + values[i / 2 * 4 + i % 2 + 2];
  const auto sums = own.halved((lane & 4) != 0, lane ^ 4)
                        .halved((lane & 8) != 0, lane ^ 8)
                        .halved((lane & 16) != 0, lane ^ 16);
  const int first = lane / 8 * 8 + lane_column(lane) + lane_row(lane) % 2;
#pragma unroll
  for (int i = 0; i < ceil_div(kCount, 16); ++i) use(first + ptx::kWarpThreads * i, sums.of[i]);
}

/// How many diagonals `sum_diagonals` leaves to each lane.
constexpr int diagonals_per_lane(int count) { return ceil_div(2 * count + kWarpRows, 32); }

/// The `i`th of them, as column minus row. One that misses the fragment becomes the nearest.
RAPT_INLINE int diagonal_of(int count, int lane, int i) {
  const int diagonal = 32 * i + lane % 4 * 8 + ((lane_column(lane) - lane_row(lane)) & 7);
  return clamp(diagonal - kWarpRows, 1 - kWarpRows, 2 * count - 1);
}

/// A lane's even columns lie on every eighth diagonal, and so do its odd ones. The lane a row above
/// has even columns on those, and takes them. Then four lanes have parts of each diagonal.
template <int kCount, class Use>
RAPT_INLINE void sum_diagonals(const float (&values)[kCount], int lane, Use use) {
  constexpr int kGroups = kCount / 4;
  // The lower row meets a diagonal eight columns after the upper one.
  const auto on_diagonal = [&](int group, int odd) {
    if (group == 0) return values[2 + odd];
    const float upper = values[4 * (group - 1) + odd];
    return group == kGroups ? upper : upper + values[4 * min(group, kGroups - 1) + 2 + odd];
  };
  // Counting groups of eight diagonals from -16, a lane's first is in group 0 or, if late, in 1.
  const bool even_is_late = lane_column(lane) >= lane_row(lane);
  const bool odd_is_late = even_is_late || lane_row(lane) == 7;
  PartialSums<kGroups + 2> own;
  float previous[2] = {};
#pragma unroll
  for (int group = 0; group < kGroups + 2; ++group) {
    float even = 0;
    float odd = 0;
    if (group <= kGroups) {
      even = on_diagonal(group, 0);
      odd = ptx::shfl(on_diagonal(group, 1), (lane + 4) % ptx::kWarpThreads);
    }
    own.of[group] = (even_is_late ? previous[0] : even) + (odd_is_late ? previous[1] : odd);
    previous[0] = even;
    previous[1] = odd;
  }
  // A diagonal goes on two rows down and two columns across, which is 9 lanes on.
  const bool odd_lane = (lane & 1) != 0;
  const auto sums = own.halved(odd_lane, (lane + (odd_lane ? 23 : 9)) % ptx::kWarpThreads)
                        .halved((lane & 2) != 0, lane ^ 18);
#pragma unroll
  for (int i = 0; i < diagonals_per_lane(kCount); ++i)
    use(diagonal_of(kCount, lane, i), sums.of[i]);
}

}  // namespace rapt::cuda
