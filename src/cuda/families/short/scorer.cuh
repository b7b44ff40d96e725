// Turns a warp's fragment of Q K^T into scores.
//
// A bias matrix of up to 64 rows that many work tiles share is resident: the plan gives each CTA
// only work tiles with the same matrix. The CTA reads it once into registers, whatever its layout,
// with -inf past the last key. All other options go through `ScoreRules`.
#pragma once

#include "cuda/families/short/config.hpp"
#include "cuda/kernels/tiles/scores.cuh"

namespace rapt::cuda::short_keys {

template <Tiling kTiling>
class Scorer {
  static constexpr int kKeys = kTiling.own_keys();
  static constexpr bool kResident = kTiling.has_resident_bias();

  static constexpr ScoreOptions options(bool resident) {
    ScoreOptions options = resident ? ScoreOptions{.type = kTiling.scores.type} : kTiling.scores;
    for (int which = 0; which < 2; ++which) {
      const BiasOption bias = kTiling.scores.bias[which];
      options.bias[which] = (bias.access == BiasAccess::strided) == resident ? bias : BiasOption{};
    }
    options.scaled &= !kResident;
    return options;
  }
  static_assert(!kResident || kTiling.scores.program.before_bias.is_identity());
  static_assert(kKeys % kBlockSide == 0 || !(kTiling.scores.mask || kTiling.scores.dropout));

 public:
  /// Rules come in whole blocks of bits. What they do to columns past the end is never compiled.
  static constexpr int kColumns = round_up(kKeys, kBlockSide);
  using Rules = ScoreRules<options(false), kColumns, false>;
  using Scores = typename Rules::Scores;

  /// The warp has the keys from `key` on, and of a resident bias the rows from `row` on.
  RAPT_INLINE Scorer(const ScoreParams& params, const WorkTile& first, int row, int key)
      : params_(params), key_(key) {
    if constexpr (kResident) {
      ScoreRules<options(true), kColumns, false>(params, first.sequence, first.head, row, key,
                                                 kPartialByBand, 0)
          .apply(bias_);
    }
  }

  /// Call it while the GEMM is running.
  [[nodiscard]] RAPT_INLINE Rules rules(const Sequence& sequence, int head, int row) const {
    const Range keys{key_, min(key_ + kKeys, sequence.k_rows)};
    const bool full = sequence.keys_of_all({row, row + kWarpRows}).covers(keys);
    const u32 flags = kVisible | kPartialByMask | (ptx::any(!full) ? kPartialByBand : 0);
    return {params_, sequence, head, row, key_, flags, dropout_key_};
  }

  RAPT_INLINE void apply(const Rules& rules, const Sequence& sequence, const BiasTile& tile,
                         Scores& scores) const {
    if constexpr (kResident) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) scores[i] = fmaf(scores[i], params_.rule.scale, bias_[i]);
    }
    rules.apply(scores, tile);
    if constexpr (!kResident) mask_past_end(scores, ptx::uniform(sequence.k_rows) - key_);
  }

 private:
  /// Masks the columns from `keys` on. They are seldom many, so it goes backwards and stops early.
  static RAPT_INLINE void mask_past_end(Scores& scores, int keys) {
    const int lane_keys = keys - lane_column(ptx::lane_here());
#pragma unroll
    for (int block = kColumns / kBlockSide - 1; block >= 0; --block) {
      if (keys >= min(kBlockSide * (block + 1), kKeys)) return;
#pragma unroll
      for (int i = 8 * block; i < 8 * (block + 1); ++i) {
        scores[i] = column_of(i) < lane_keys ? scores[i] : -kInfinity;
      }
    }
  }

  const ScoreParams& params_;
  int key_;
  u64 dropout_key_ = load_dropout_key<kTiling.scores>(params_);
  Scores bias_ = {};
};

}  // namespace rapt::cuda::short_keys
