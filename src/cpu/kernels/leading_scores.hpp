// Computes again, in float64, the few large float32 scores that decide a row.
//
// Softmax turns a score's absolute error into a relative one, so even the rounding of a large score
// shows where two or three keys share the probability. Those scores are rounded only after the
// row's maximum has been subtracted. Which they are follows from the row's scores in one tile of
// keys, so forward, backward and tangents agree on them.
#pragma once

#include "cpu/kernels/softmax.hpp"

namespace rapt::cpu::RAPT_ISA {

using Doubles = double __attribute__((vector_size(sizeof(Floats))));
using HalfFloats = float __attribute__((vector_size(sizeof(Floats) / 2)));
inline constexpr int kHalfLanes = kLanes / 2;

/// GCC 12 takes several instructions for a `__builtin_convertvector` to this type.
inline Doubles load_widened(const float* from) {
  return [=]<int... kLane>(std::integer_sequence<int, kLane...>) { return Doubles{from[kLane]...}; }
  (std::make_integer_sequence<int, kHalfLanes>{});
}

class LeadingScores {
 public:
  LeadingScores(const Call& call, const BlockRows& rows) : call_(call), rows_(rows) {}

  /// Takes a tile of scores and what softmax subtracts from each row. Returns what is still to be
  /// subtracted: the same, or zeros.
  [[nodiscard]] float* refine(const TileRules& rules, Range keys, Matrix tile,
                              float* maxima) const {
    float least[kTile];
    if (!applies_ || !choose(rules, keys, tile, maxima, least)) return maxima;
    subtract_and_replace(rules, keys, tile, least, maxima);
    alignas(Floats) static float zeros[kTile] = {};  // Never written.
    return zeros;
  }

 private:
  static constexpr int kFewKeys = 16;
  static constexpr float kHuge = 0x1p14F;   ///< Such scores are mostly a mask's bias.
  static constexpr float kReach = 7;        ///< Scores this far under the tile's greatest lead.
  static constexpr float kMostLeading = 8;  ///< The errors of more than this many average out.
  /// Where huge terms cancel, a correction could take a score far over the maximum.
  static constexpr float kLargestChange = 0x1p-4F;

  static bool any_of(Ints lanes) {
    return sum_of_lanes(__builtin_convertvector(lanes, Floats)) != 0;
  }

  [[nodiscard]] bool has_few_keys() const { return rows_.sequence().k_rows <= kFewKeys; }

  /// The larger the scores, the fewer rows have close rivals. Where many have, any float32 formula
  /// has errors as large in one of them, and the time would be wasted. A few keys may all have
  /// small scores by chance, though their terms are large.
  [[nodiscard]] float least_large() const {
    if (has_few_keys()) return rows_.few() ? 0 : 4;
    return max(8.0F, static_cast<float>(rows_.queries()) / 4);
  }

  /// Of the rows at `lane`, whose greatest are `top`.
  [[nodiscard]] Floats size_of_scores(Matrix tile, int keys, int lane, Floats top) const {
    Floats size = abs(top);
    for (int key = 0; has_few_keys() && key < keys; ++key) {
      const Floats own = abs(load(tile[key] + lane));
      size = own < kHuge ? lanewise_max(own, size) : size;
    }
    return size;
  }

  /// Finds the score over which each row's are replaced. Returns whether there are any.
  [[gnu::noinline]] bool choose(const TileRules& rules, Range keys, Matrix tile,
                                const float* maxima, float* least) const {
    const float unit = rules.unit();
    // A key with no rival in any tile keeps its probability of exactly 1.
    const float fewest = rows_.sequence().k_rows > kTile || problem_.has_sinks ? 1 : 2;
    bool any = false;
    for (int lane = 0; lane < rules.lanes(); lane += kLanes) {
      store(least + lane, splat(kInfinity));
      // Beside a maximum under half that size, a large score has no probability.
      const auto has_large =
          (abs(load(maxima + lane)) * unit > (has_few_keys() ? -1 : large_ / 2)) &&
          lane_numbers() + lane < rules.lanes();
      if (!any_of(has_large)) continue;
      const Floats top = column_maximum(tile, keys.size(), lane);
      const Floats size = size_of_scores(tile, keys.size(), lane, top) * unit;
      const auto is_large = has_large && size > large_ && size < kHuge;
      if (!any_of(is_large)) continue;
      const Floats bound = is_large ? top - kReach / unit : splat(kInfinity);
      Floats count{};
      for (int key = 0; key < keys.size(); ++key) {
        count += load(tile[key] + lane) > bound ? splat(1) : Floats{};
      }
      const auto chosen = count >= fewest && count <= kMostLeading;
      store(least + lane, chosen ? bound : splat(kInfinity));
      any |= any_of(chosen);
    }
    return any;
  }

  [[gnu::noinline]] void subtract_and_replace(const TileRules& rules, Range keys, Matrix tile,
                                              const float* least, const float* maxima) const {
    Query queries[kTile];
    rules.for_each_query([&](Query query) { queries[query.lane] = query; });
    const RowStarts key_rows(rows_.k(keys));
    for (int first = 0; first < rules.lanes(); first += kLanes) {
      const Floats maximum = finite_or_zero(load(maxima + first));
      for (int key = 0; key < keys.size(); ++key) {
        const Floats scores = load(tile[key] + first);
        store(tile[key] + first, scores - maximum);
        const auto leading = scores > load(least + first);
        if (!any_of(leading)) continue;
        for (int i = 0; i < kLanes; ++i) {
          if (leading[i] == 0) continue;
          const double exact =
              score_of(queries[first + i], key_rows.at<float>(key), keys.begin + key) /
              rules.unit();
          if (__builtin_fabs(exact - scores[i]) * rules.unit() < kLargestChange) {
            tile[key][first + i] = static_cast<float>(exact - maximum[i]);
          }
        }
      }
    }
  }

  /// `key_row` is that of the block's first key head.
  [[nodiscard]] double score_of(Query query, const float* key_row, int key) const {
    const Operands& operands = call_.operands;
    const float* const q = operands.q.at<float>(rows_.start_of(operands.q, query));
    const float* const k =
        key_row + (query.head / problem_.group() - rows_.kv_head()) * operands.k.head;
    const i64 strides[] = {operands.q.column, operands.k.column};
    Doubles sums[2] = {};
    const bool dense = strides[0] == 1 && strides[1] == 1;
    for_each_vector(problem_.head_dim, dense ? 1 : 0, [&](int column, i64 stride, int left) {
      float parts[2][kLanes];
      interleave<2>([&](int which) {
        const i64 step = stride == 1 ? 1 : strides[which];
        store(parts[which], load((which == 0 ? q : k) + column * step, step, left));
      });
      interleave<2>([&](int half) {
        sums[half] +=
            load_widened(parts[0] + half * kHalfLanes) * load_widened(parts[1] + half * kHalfLanes);
      });
    });
    double score = 0;
    for (int i = 0; i < kHalfLanes; ++i) score += sums[0][i] + sums[1][i];
    score *= problem_.score.scale;

    const ChosenKeys chosen = rows_.chosen();
    if (chosen.keys != nullptr) key = chosen.keys[key];
    for (const Strided& bias : operands.bias) {
      if (!bias.present) continue;
      score += element_of(
          bias, bias.offset(rows_.sequence().batch, query.head, query.row + chosen.row, key));
    }
    return score;
  }

  const Call& call_;
  const BlockRows& rows_;
  const Problem& problem_ = call_.problem;
  bool applies_ = problem_.kv_type == Scalar::float32 && problem_.program.is_identity();
  float large_ = least_large();
};

}  // namespace rapt::cpu::RAPT_ISA
