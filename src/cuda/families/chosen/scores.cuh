// The score options, for a fragment whose rows are heads of one query, and whose columns are any
// keys. Its scores have so little in common that each is done by itself.
#pragma once

#include "cuda/families/chosen/task.cuh"
#include "cuda/kernels/tiles/scores.cuh"

namespace rapt::cuda::chosen {

/// `values[index]`, for an array in registers and an index that need not be a constant.
template <class T, int kCount>
RAPT_INLINE T pick(const T (&values)[kCount], int index) {
  T picked = values[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) picked = index == i ? values[i] : picked;
  return picked;
}

template <ScoreOptions kOptions>
class ListScores {
 public:
  struct Score {
    float value;
    float derivative = 1;
    int element = 0;  ///< Of the table, if the derivative is by a lookup.
  };

  RAPT_INLINE ListScores(const ScoreParams& params, const Task& task)
      : params_(params), task_(task) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      programs_[half].load(params, task.sequence.batch, task.head(half));
  }

  /// Comes before the rest, for each tile.
  RAPT_INLINE void take(const KeyTile& tile) {
#pragma unroll
    for (int j = 0; j < 4; ++j) keys_[j] = tile.keys[lane_column() + j / 2 * 8 + j % 2];
  }

  /// Of register `i`. Key 0 stands in for none.
  [[nodiscard]] RAPT_INLINE ScorePlace place_of(int i) const {
    const int key = max(key_of(i), 0);
    return {task_.sequence.index, task_.head(half_of(i)), task_.query, key,
            static_cast<float>(task_.sequence.offset + task_.query - key)};
  }

  /// The score of register `i` before any mask, from its q . k, and its derivative by `kVariable`.
  template <int kVariable>
  [[nodiscard]] RAPT_INLINE Score score(int i, float dot) const {
    const ScorePlace place = place_of(i);
    const HeadProgram<kProgram> program = half_of(i) == 0 ? programs_[0] : programs_[1];
    Score score{dot};
    const auto on_factor = [&](float factor, int element) {
      score.derivative *= factor;
      score.element = element;
    };
    if constexpr (!kProgram.before_bias.is_identity()) {
      score.value =
          program.template run<kProgram.before_bias, kProgram.factor_before_bias(kVariable)>(
              params_, dot, place, on_factor);
    } else if constexpr (kOptions.scaled) {
      score.value = __fmul_rn(dot, params_.rule.scale);
    }
    add_bias<0>(score.value, place);
    add_bias<1>(score.value, place);
    if constexpr (!kProgram.after_bias.is_identity()) {
      score.value =
          program.template run<kProgram.after_bias, kProgram.factor_after_bias(kVariable),
                               element_node(kVariable)>(params_, score.value, place, on_factor);
    }
    return score;
  }

  /// Turns Q K^T into scores, with -inf for the masked ones, and gives their derivatives by it.
  RAPT_INLINE void apply(Fragment& scores, Fragment& derivatives) const {
    map_scores<true>(
        scores,
        [&](int i, float dot, auto on_factor) {
          const Score own = score<kByScaledDot>(i, dot);
          on_factor(own.derivative, 0);
          return own.value;
        },
        [&](int i, float derivative, int) { derivatives[i] = derivative; });
    u32 shown = ~0U;
    if constexpr (kOptions.mask != kNoMask) {
      shown = bits_of([&](const ScorePlace& at) {
        return shows(params_.mask_as<kOptions.mask>(), task_.sequence.batch, at.head, at.query,
                     at.key);
      });
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      scores[i] = key_of(i) >= 0 && (shown >> i & 1) != 0 ? scores[i] : -kInfinity;
    if constexpr (kProgram.can_fault)
      report_faults<kNoMask>(params_, task_.sequence, scores, [&](int i) { return place_of(i); });
  }

  /// Bit `i` says whether dropout keeps register `i`.
  [[nodiscard]] RAPT_INLINE u32 kept() const {
    if constexpr (!kOptions.dropout) return ~0U;
    return bits_of([&](const ScorePlace& at) {
      const u32 word =
          params_.dropout.keep_bits(dropout_key_, at.sequence, at.head, at.query / kBlockSide,
                                    at.key / kBlockSide, word_of(at.query));
      return (word >> bit_of(at.query, at.key) & 1) != 0;
    });
  }

 private:
  static constexpr ScoreProgram kProgram = kOptions.program;

  static constexpr u8 element_node(int variable) {
    return variable < kByLookup ? ScoreNode::kNone
                                : kOptions.program.lookups[variable - kByLookup].element;
  }

  [[nodiscard]] RAPT_INLINE int key_of(int i) const { return pick(keys_, i / 4 * 2 + i % 2); }

  [[nodiscard]] RAPT_INLINE u32 bits_of(auto holds) const {
    u32 bits = 0;
#pragma unroll 1
    for (int i = 0; i < 8; ++i) bits |= u32{holds(place_of(i))} << i;
    return bits;
  }

  template <int kWhich>
  RAPT_INLINE void add_bias(float& score, const ScorePlace& at) const {
    constexpr BiasOption kBias = kOptions.bias[kWhich];
    if constexpr (kBias.access != BiasAccess::none) {
      const Strided& bias = params_.bias[kWhich];
      const i64 element = bias.offset(task_.sequence.batch, at.head, at.query, at.key);
      score = __fadd_rn(score, load_float(bias, element, kBias.type));
    }
  }

  const ScoreParams& params_;
  const Task& task_;
  int keys_[4];
  HeadProgram<kProgram> programs_[2];
  u64 dropout_key_ = load_dropout_key<kOptions>(params_);
};

}  // namespace rapt::cuda::chosen
