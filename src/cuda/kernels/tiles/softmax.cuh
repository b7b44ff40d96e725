// Softmax over tiles of keys, for the two rows that a lane has.
//
// Any reference point gives the same softmax; the running maximum only keeps the exponentials in
// range. So a tile first tries the reference it inherits, and skips the maximum, its shuffles and
// the rescaling of the output. The row sums, needed anyway, show whether that went well. If not,
// the scores are still intact: the tile is done again the careful way, and so are all later ones,
// which bounds the waste at one tile on inputs whose scores keep climbing.
#pragma once

#include "cuda/kernels/tiles/residual.cuh"
#include "cuda/kernels/tiles/row_stats.cuh"
#include "cuda/kernels/tiles/store.cuh"

namespace rapt::cuda {

template <Scalar kType>
class OnlineSoftmax {
 public:
  /// Turns a tile's scores into packed, unnormalised probabilities. Rescales `out`, the sum of
  /// the earlier tiles' weighted values, whenever the reference moves.
  template <int kCount, int kOutCount>
  RAPT_INLINE void add_tile(float (&scores)[kCount], u32 (&probabilities)[kCount / 2],
                            float (&out)[kOutCount], float to_exponent) {
    float tile_sum[2];
    bool careful = needs_care_;
#pragma unroll 1
    while (true) {
      if (careful) move_reference(scores, out, to_exponent);
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const int half = half_of(i);
        const float first = ptx::ex2(fmaf(scores[i], to_exponent, -offset_[half]));
        const float second = ptx::ex2(fmaf(scores[i + 1], to_exponent, -offset_[half]));
        tile_sum[half] = (i < 4 ? first : tile_sum[half] + first) + second;
        probabilities[i / 2] = ptx::pack<kType>(first, second);
      }
      if (careful || !ptx::any(fmaxf(tile_sum[0], tile_sum[1]) > kLargestSum)) break;
      careful = climbing_ = true;
    }
    sum_[0] += tile_sum[0];
    sum_[1] += tile_sum[1];
  }

  struct Row {
    float factor;  ///< Normalises the output.
    float lse;
    RowStats stats;
  };

  /// Ends one of the two rows. Without a sink, pass -inf.
  [[nodiscard]] RAPT_INLINE Row finish(int half, float to_exponent, float sink) const {
    const float sum = across_row(sum_[half], [](float a, float b) { return a + b; });
    if (sum == 0) return {0, sink, stats_from(sink, to_exponent)};
    Row row{.factor = ptx::rcp(sum), .stats = reference_for(max_[half], to_exponent)};
    row.stats.offset += ptx::lg2(sum);
    row.lse = log_sum_exp(row.stats, to_exponent);
    if (sink == -kInfinity) return row;

    const float excess = (sink - row.lse) * kLog2E;
    const float gain = ptx::lg2(1 + ptx::ex2(-fabsf(excess)));  // Over the larger of the two.
    row.factor *= ptx::ex2(-gain - fmaxf(excess, 0));
    row.lse = fmaf(gain, kLn2, fmaxf(row.lse, sink));
    if (excess > 0) row.stats = stats_from(sink, to_exponent);
    row.stats.offset += gain;
    return row;
  }

 private:
  /// Far below overflow, because a key that outweighs the rest of its row by more than this must
  /// get a probability of exactly 1, or its rounding would spoil the row's small gradients.
  static constexpr float kLargestSum = 256;

  template <int kCount, int kOutCount>
  RAPT_INLINE void move_reference(float (&scores)[kCount], float (&out)[kOutCount],
                                  float to_exponent) {
    float max[2][2] = {{max_[0], max_[0]}, {max_[1], max_[1]}};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      max[half_of(i)][i % 2] = fmaxf(max[half_of(i)][i % 2], scores[i]);
    }

    float factor[2];
    float shift[2];
    bool unusual = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowStats before = reference_for(max_[half], to_exponent);
      const bool was_empty = max_[half] == -kInfinity;
      max_[half] = across_row(fmaxf(max[half][0], max[half][1]),
                              [](float a, float b) { return fmaxf(a, b); });
      const RowStats now = reference_for(max_[half], to_exponent);
      const float change = fmaf(before.shift - now.shift, to_exponent, before.offset - now.offset);
      factor[half] = was_empty ? 1 : ptx::ex2(change);
      sum_[half] *= factor[half];
      offset_[half] = now.offset;
      shift[half] = now.shift;
      unusual |= now.shift != 0 || max_[half] == -kInfinity;
    }

    if (ptx::any(factor[0] != 1 || factor[1] != 1)) {
#pragma unroll
      for (int i = 0; i < kOutCount; ++i) out[i] *= factor[half_of(i)];
    }
    unusual = ptx::any(unusual);
    if (unusual) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] -= shift[half_of(i)];
    }
    needs_care_ = climbing_ || unusual;
  }

  float max_[2] = {-kInfinity, -kInfinity};  ///< As of the last careful tile.
  float offset_[2] = {};
  float sum_[2] = {};  ///< This lane's part.
  bool needs_care_ = true;
  bool climbing_ = false;
};

/// Normalises a warp's 16 rows, which start at `row` of the item's sequence, and writes all that
/// forward leaves of them.
template <Scalar kType, int kCount>
RAPT_INLINE void write_rows(const RowResults& results, const Strided& sinks,
                            const ScoreParams& params, const Sequence& sequence, int head, int row,
                            Range columns, const OnlineSoftmax<kType>& softmax,
                            float (&out)[kCount], u32 staging) {
  const bool has_sink = sinks.present && sequence.index >= 0;
  const float sink = has_sink ? load_float(sinks, head * sinks.head, sinks.type) : -kInfinity;
  using Row = typename OnlineSoftmax<kType>::Row;
  const Row rows[2] = {softmax.finish(0, params.to_exponent, sink),
                       softmax.finish(1, params.to_exponent, sink)};
  const float factor[2] = {rows[0].factor * params.dropout.keep_scale,
                           rows[1].factor * params.dropout.keep_scale};
#pragma unroll
  for (int i = 0; i < kCount; ++i) out[i] *= factor[half_of(i)];

  const auto span_of = [&](const Strided& tensor, int element_bytes, Range span_columns) {
    return RowSpan::of(tensor, element_bytes, sequence.batch, head, sequence.q_start,
                       sequence.q_rows, row, span_columns);
  };
  store_fragment<kType>(span_of(results.out, 2, columns), staging, out, 1);

  // Two of the four lanes of a row each write one of their two rows.
  const int half = ptx::lane() % 4;
  const int own_row = row + lane_row() + 8 * half;
  if (half < 2 && own_row < sequence.q_rows && columns.begin == 0) {
    const auto element = [&](const Strided& tensor) {
      return tensor.offset(sequence.batch, head, sequence.q_start + own_row);
    };
    const auto mine = half == 0 ? Row(rows[0]) : Row(rows[1]);
    if (results.lse.present) *results.lse.at<float>(element(results.lse)) = mine.lse;
    if (results.stats.present) *results.stats.at<RowStats>(element(results.stats)) = mine.stats;
  }

  if (!results.residual.present) return;
  const Range groups{columns.begin, round_up(columns.end, kResidualGroup)};
  store_words<ceil_div(kCount, 8) * 2>(span_of(results.residual, 1, groups), staging, [&](int i) {
    const int first = i / 2 * 8 + i % 2 * 2;
    const int second = first + 4 < kCount ? first + 4 : first;
    return residual_word<kType>(out[first], out[first + 1], out[second], out[second + 1]);
  });
}

}  // namespace rapt::cuda
