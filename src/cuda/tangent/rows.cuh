// Forward mode for a warp's 16 queries: all that happens between the GEMMs, for both kernels.
//
// Write X' for the tangent of X. With S' = scale (Q' K^T + Q K'^T), and m the mean of a row of S'
// under its probabilities P,
//
//   LSE' = m        O' = P V' + (P * (S' - m)) V.
//
// The usual online form adds up (P * S') V and subtracts m O at the end. But P * S' is rounded to
// 16 bits, so that difference keeps the rounding of all that cancels in it. Here each tile is
// centred on the mean of the keys so far. When the mean then moves by d, subtracting d O from O'
// centres the earlier tiles on it too.
#pragma once

#include "cuda/kernels/tiles/scores.cuh"
#include "cuda/kernels/tiles/tile_iterator.cuh"
#include "cuda/kernels/tiles/write_rows.cuh"
#include "cuda/tangent/config.hpp"

namespace rapt::cuda {

/// It holds `kColumns` of O and of O'. In float32 it writes only the tangents: see plan.cpp.
template <ScoreOptions kOptions, TangentOptions kTangents, int kKeys, int kColumns>
class TangentRows {
 public:
  static constexpr int kCount = kKeys / 2;
  using Scores = float[kCount];
  using Rules = ScoreRules<kOptions, kKeys, false>;

  /// `row` is the warp's first within the sequence.
  RAPT_INLINE TangentRows(const TangentParams& params, const WorkTile& work_tile, int row)
      : params_(params), work_tile_(work_tile), row_(row) {}

  [[nodiscard]] RAPT_INLINE Rules rules_for(const Iteration& iteration) const {
    return Rules(params_.scores, work_tile_.sequence, work_tile_.head, row_, iteration.tile * kKeys,
                 iteration.flags, load_dropout_key<kOptions>(params_.scores));
  }

  /// Turns Q K^T in `scores` into P, and Q' K^T + Q K'^T in `moved` into P * (S' - m), both after
  /// dropout. It calls `wait_for_moved()` as late as it can. No GEMM may be adding to O or O'.
  template <class Wait>
  RAPT_INLINE void add_tile(const Rules& rules, const Iteration& iteration, Scores& scores,
                            Scores& moved, Wait wait_for_moved) {
    if constexpr (kHasChainRule) {
      wait_for_moved();
      differentiate(rules, iteration.tile * kKeys, scores, moved);
    } else {
      rules.apply(scores);
    }
    max_scores_.add(scores);
    float factors[4] = {1, 1, 1, 1};  // A fragment for the softmax to rescale.
    softmax_.exact_tile(scores, factors, params_.scores.scale_log2);
    if (ptx::any(factors[0] != 1 || factors[2] != 1)) {
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        out[i] *= factors[2 * half_of(i)];
        tangent[i] *= factors[2 * half_of(i)];
      }
    }
    if constexpr (!kHasChainRule) {
      wait_for_moved();
      scale(moved);
    }
    if constexpr (kTangents.scores) update_means(iteration.flags, factors, scores, moved);

    rules.drop(scores);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kIsFloat32) scores[i] *= headroom();
      if constexpr (kTangents.scores) moved[i] = scores[i] * (moved[i] - mean_[half_of(i)]);
    }
  }

  /// The results are these `columns` of the head. `staging` is as for `store_fragment`.
  template <class Staging>
  RAPT_INLINE void write(Range columns, Staging staging) {
    const Sequence& sequence = work_tile_.sequence;
    const auto targets_in = [&](const RowResults& results) {
      return RowTargets::of<kType>(results, params_.scores, sequence, work_tile_.head, row_,
                                   columns.begin);
    };
    const RowResults& results = params_.tangents.results;
    RowTargets targets = targets_in(results);
    if (ptx::any(targets.sink != -kInfinity)) add_sink(targets.sink);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int lane = ptx::lane_here();
      const int row = lane_row(lane) + 8 * half;
      const bool writes = lane_column(lane) == 0 && row < targets.rows && columns.begin == 0;
      ptx::st_global_if(writes && results.lse.present, targets.lse + row * results.lse.row,
                        mean_[half]);
    }
    if constexpr (kIsFloat32) targets.scale /= headroom();
    Writer(results, targets, columns.size(), softmax_, false).write(tangent, staging);

    if constexpr (!kIsFloat32) {
      max_scores_.write(params_.max_scores, params_.scores, sequence, work_tile_.head, row_);
      Writer(params_.results, targets_in(params_.results), columns.size(), softmax_,
             columns.begin == 0)
          .write(out, staging);
    }
  }

  // The accumulators of O and O', unnormalised.
  float out[kColumns / 2] = {};
  float tangent[kColumns / 2] = {};

 private:
  static constexpr Scalar kType = kOptions.type;
  static constexpr ScoreProgram kProgram = kOptions.program;
  static constexpr bool kIsFloat32 = kType == Scalar::float32;
  static constexpr bool kHasDots = kTangents.q || kTangents.k;
  /// Whether S' is more than the scaled dot products.
  static constexpr bool kHasChainRule =
      kTangents.scores && (!kProgram.is_identity() || kTangents.bias[0] || kTangents.bias[1]);
  using Writer = RowWriter<kType>;

  /// A power of two that brings a row's sum of P under 1. A sum of float32 values then overflows
  /// only if their mean does.
  [[nodiscard]] RAPT_INLINE float headroom() const {
    return __int_as_float((127 - 32 + __clz(work_tile_.sequence.k_rows)) << 23);
  }

  RAPT_INLINE void scale(Scores& moved) const {
#pragma unroll
    for (int i = 0; kHasDots && i < kCount; ++i) moved[i] *= params_.scores.rule.scale;
  }

  /// Applies the rules to `scores`, and their derivatives to `moved`.
  RAPT_INLINE void differentiate(const Rules& rules, int first_key, Scores& scores,
                                 Scores& moved) const {
    const Tangents& tangents = params_.tangents;
    const Sequence& sequence = work_tile_.sequence;
    Scores dots;
    copy(scores, dots);
    scale(moved);
    rules.apply(scores, {}, [&](int i, float factor, int) {
      if constexpr (kHasDots) moved[i] *= factor;
    });

    for_each_node<0, 1>([&]<int kWhich>() __attribute__((always_inline)) {
      if constexpr (kTangents.bias[kWhich]) {
        int lane = ptx::lane_here();
        add_term<kByBias>(rules, dots, moved, [&](int i, int) {
          // Block by block, or the addresses of all the loads would be in registers at once.
          if (i % 4 == 0) lane |= ptx::zero_after(i == 0 ? scores[kCount - 1] : moved[i - 1]);
          constexpr Scalar kBiasType = kOptions.bias[kWhich].type;
          const Strided& bias = tangents.bias[kWhich];
          const int query = min(row_ + lane_row(lane) + 8 * half_of(i), sequence.q_rows - 1);
          const int key = min(first_key + lane_column(lane) + column_of(i), sequence.k_rows - 1);
          return load_float(bias, bias.offset(sequence.batch, work_tile_.head, query, key),
                            kBiasType);
        });
      }
    });
    for_each_node<0, kMaxCaptured - 1>([&]<int kWhich>() __attribute__((always_inline)) {
      if constexpr (kTangents.captured[kWhich] && kProgram.after_bias.captures(kWhich)) {
        const Strided& tensor = tangents.captured[kWhich];
        const float value =
            load_float(tensor, tensor.offset(sequence.batch, work_tile_.head), tensor.type);
        add_term<kWhich>(rules, dots, moved, [&](int, int) { return value; });
      }
    });
    for_each_node<0, kProgram.lookup_count - 1>([&]<int kWhich>() __attribute__((always_inline)) {
      add_term<kByLookup + kWhich>(rules, dots, moved, [&](int, int element) {
        constexpr int kTable = kProgram.lookups[kWhich].table;
        constexpr Scalar kTableType = kTangents.table_types[kTable];
        return value_of<kTableType>(table_of<kTableType>(tangents.tables[kTable])[element]);
      });
    });
  }

  /// Adds each score's derivative by `kVariable` times `tangent_of(i, element)`. The rules run
  /// again for that, and the compiler joins what the runs have in common.
  template <int kVariable, class TangentOf>
  static RAPT_INLINE void add_term(const Rules& rules, const Scores& dots, Scores& moved,
                                   TangentOf tangent_of) {
    if constexpr (kProgram.factor_after_bias(kVariable) == ScoreNode::kNone) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) moved[i] += tangent_of(i, 0);
    } else {
      constexpr u8 kElement = kVariable < kByLookup
                                  ? ScoreNode::kNone
                                  : kProgram.lookups[max(kVariable - kByLookup, 0)].element;
      Scores unused;
      copy(dots, unused);
      rules.template adjust<kVariable, kElement>(
          unused, {}, [&](int i, float factor, int element) __attribute__((always_inline)) {
            moved[i] = fmaf(factor, tangent_of(i, element), moved[i]);
          });
    }
  }

  static RAPT_INLINE void copy(const Scores& from, Scores& to) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) to[i] = from[i];
  }

  /// Takes a tile into the means. `factors` are those by which the softmax has rescaled the rows.
  RAPT_INLINE void update_means(u32 flags, const float (&factors)[4], const Scores& probabilities,
                                Scores& moved) {
    // The tangent of a masked score may be anything.
    if (kOptions.scaled || (flags & (kPartialByBand | kPartialByMask)) != 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) moved[i] = probabilities[i] == 0 ? 0 : moved[i];
    }
    float own[4] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) own[i % 4] = fmaf(probabilities[i], moved[i], own[i % 4]);
    float means[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      weighted_[half] = fmaf(weighted_[half], factors[2 * half], own[2 * half] + own[2 * half + 1]);
      const float sum = softmax_.totals(half, params_.scores.scale_log2).divisor;
      const float weighted = sum_across_row(weighted_[half]);
      means[half] = sum == 0 ? 0 : weighted * ptx::rcp(sum);
    }
    recentre(means);
  }

  RAPT_INLINE void recentre(const float (&means)[2]) {
    const float changes[2] = {mean_[0] - means[0], mean_[1] - means[1]};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i)
      tangent[i] = fmaf(changes[half_of(i)], out[i], tangent[i]);
    mean_[0] = means[0];
    mean_[1] = means[1];
  }

  /// A sink is one more score, whose value is 0.
  RAPT_INLINE void add_sink(float sink) {
    const Strided& sinks = params_.tangents.sinks;
    const float moved =
        sinks.present ? load_float(sinks, work_tile_.head * sinks.head, sinks.type) : 0;
    const float scale_log2 = params_.scores.scale_log2;
    float means[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto keys = Writer::finish(softmax_.totals(half, scale_log2), scale_log2);
      const RowStats stats = Writer::with_sink(keys, sink, scale_log2).stats;
      const float probability = ptx::ex2(sink_exponent(sink, stats, scale_log2));
      means[half] = fmaf(probability, moved - mean_[half], mean_[half]);
    }
    recentre(means);
  }

  const TangentParams& params_;
  const WorkTile& work_tile_;
  int row_;
  OnlineSoftmax<kType> softmax_;
  MaxScores<kOptions> max_scores_;
  float weighted_[2] = {};  ///< The sums of P * S' over this lane's columns.
  float mean_[2] = {};
};

}  // namespace rapt::cuda
