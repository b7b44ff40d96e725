// The first half of an iteration: S^T = K Q^T and dP^T = V dO^T, and from them P^T and dS^T.
//
// A 64 x 64 wgmma with both operands in shared memory takes all of that memory's bandwidth, and
// other accesses queue behind it. Two things reduce the traffic. Spare registers hold columns of K.
// And each query's LSE and delta, which every thread would otherwise load, are subtracted by one
// more wgmma at the end of each GEMM.
#pragma once

#include "cuda/families/hopper/backward/bias_adder.cuh"
#include "cuda/families/hopper/backward/shared.cuh"
#include "cuda/kernels/tiles/lookup_gradient.cuh"
#include "cuda/kernels/tiles/score_gradient.cuh"

namespace rapt::cuda::hopper {

/// A consumer's 64 rows of K as operand A, the first `kHeld` blocks of 16 columns in registers.
class KeyOperand {
 public:
  RAPT_INLINE KeyOperand(u32 tile, int warp) : shared_(tile, warp / 4 * kWarpgroupRows) {
    const int lane = ptx::lane_here();
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      const ptx::Words block =
          ptx::ldmatrix(tile + kKTile.offset(warp * kWarpRows + matrix_lane_row(lane),
                                             16 * k + matrix_lane_column(lane)));
#pragma unroll
      for (int i = 0; i < 4; ++i) held_.pairs[4 * k + i] = block.word[i];
    }
  }

  /// Issues d = K B.
  template <int kCount, class B>
  RAPT_INLINE void gemm(float (&d)[kCount], const B& b) const {
#pragma unroll
    for (int k = 0; k < ceil_div(kConfig.head_dim, 16); ++k) {
      if (k < kHeld) {
        multiply_step<kType>(d, held_, b, k, k > 0);
      } else {
        multiply_step<kType>(d, shared_, b, k, k > 0);
      }
    }
  }

 private:
  static constexpr int kHeld = kConfig.k_blocks_held;

  Operand<kKTile, Over::columns> shared_;
  PackedFragment<16 * max(kHeld, 1)> held_{};
};

/// Adds a number to each column of an accumulator by a wgmma. A is all 0.5, and B holds the
/// bfloat16 terms of each number (`LseDeltaOperand`) twice.
class ColumnAdder {
 public:
  /// A packed pair of 0.5s. If it knew the value, ptxas 13.0 would rebuild A for every wgmma, in
  /// registers of its own.
  static RAPT_INLINE u32 opaque_halves() {
    return 0x3f003f00 | ptx::zero_after(__uint_as_float(ptx::thread_here()));
  }

  /// Call it before `wgmma_fence`. Clearing bits that are 0 anyway makes A four distinct values.
  explicit RAPT_INLINE ColumnAdder(u32 halves) {
    u32 fresh[] = {halves};
    ptx::pin(fresh);
#pragma unroll
    for (int i = 0; i < 4; ++i) halves_[i] = fresh[0] & ~(1U << i);
    ptx::pin(halves_);
  }

  /// The descriptor has no swizzle, and a leading offset of 0, so that it reads 8 elements twice.
  template <int kCount>
  RAPT_INLINE void add(float (&d)[kCount], u32 first_row) const {
    constexpr u64 kEightRowStride = 8;
    ptx::Wgmma<2 * kCount>::template run<Scalar::bfloat16, false>(
        d, halves_, kEightRowStride << 32 | first_row / 16, true);
  }

 private:
  u32 halves_[4];
};

/// With `dp_halves`, an iteration takes its queries in two passes.
inline constexpr int kPasses = kConfig.dp_halves ? 2 : 1;
inline constexpr int kPassQueries = kQueries / kPasses;
using Fragment = PackedFragment<kPassQueries>;
static_assert(!kConfig.sums_lookups || kPasses == 1,
              "their memory is where a first pass has its dS");

/// A consumer warp has one for each work tile.
class Scores {
 public:
  RAPT_INLINE Scores(const ScoreParams& params, const Shared& shared, const WorkTile& work_tile,
                     const Stage& k_stage, const Stage& v_stage, int warp, int first_key,
                     u64 dropout_key)
      : params_(params),
        shared_(shared),
        work_tile_(work_tile),
        warp_(warp),
        first_key_(first_key),
        dropout_key_(dropout_key),
        k_(shared.k(k_stage), warp),
        v_(shared.v(v_stage)) {}

  /// P after dropout, for a kernel that computes only dV, and so has a single pass.
  RAPT_INLINE void probabilities(const QueryStages& stages, const IterationInfo& info,
                                 IterationFlags flags, Fragment& p) const {
    float scores[kPassQueries / 2] = {};
    issue_scores(scores, stages, ColumnAdder(halves_));
    const Rules rules = rules_of(info, flags, 0);
    const Gradient gradient(rules, lse_delta_of(stages), flags.shifted());
    ptx::wgmma_wait<0>();
    ptx::pin(scores);
    gradient.probabilities(scores, bias_of(stages, 0), params_.scale_log2);
    gradient.pack_kept(scores, p.pairs);
  }

  /// Leaves P after dropout, and dS, of the last pass's queries. With two passes, `use_first()` is
  /// called while `p` and `ds` hold the first's. `between()` runs after the first exponentials; if
  /// it has a branch, ptxas 13.0 cannot move the wait for dP ahead of them. `memory()` is for
  /// `LookupGradients`.
  template <class UseFirst, class Between, class Memory>
  RAPT_INLINE void gradients(const QueryStages& stages, const IterationInfo& info,
                             IterationFlags flags, Fragment& p, Fragment& ds, UseFirst use_first,
                             Between between, const LookupSums& lookup_sums, Memory memory,
                             const BiasSums& bias_sums) const {
    const ColumnAdder adder(halves_);
    float scores[kPasses][kPassQueries / 2] = {};
    auto& all_scores = reinterpret_cast<float(&)[kQueries / 2]>(scores);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int first = pass * kPassQueries;
      float dp[kPassQueries / 2] = {};
      if constexpr (kConfig.dp_first()) {
        issue_dp(dp, stages, adder, first);
        stages.q.wait_until_full();
        issue_scores(all_scores, stages, adder);
      } else {
        if (pass == 0) issue_scores(all_scores, stages, adder);
        if (pass == 0 && !kConfig.dout_with_q()) stages.dout.wait_until_full();
        issue_dp(dp, stages, adder, first);
      }
      if (pass > 0) use_first();

      const Rules rules = rules_of(info, flags, first);
      Gradient gradient(rules, lse_delta_of(stages), flags.shifted(), first);
      constexpr bool kDpLater = !kConfig.dp_first();
      if (pass == 0 || !kDpLater) ptx::wgmma_wait<kDpLater ? 1 : 0>();
      if (pass == 0) ptx::pin(all_scores);
      if constexpr (!kDpLater) ptx::pin(dp);
      const auto wait_for_dp = [&] {
        ptx::wgmma_wait<0>();
        ptx::pin(dp);
      };
      LookupGradients<kScores, kPassQueries, kConfig.exact_lookups> lookups;
      if constexpr (kConfig.sums_lookups) {
        gradient.probabilities(scores[pass], bias_of(stages, first), params_.scale_log2, lookups);
      } else {
        gradient.probabilities(scores[pass], dp, bias_of(stages, first), params_.scale_log2,
                               wait_for_dp);
      }
      ptx::pin(scores[pass]);
      if (pass == 0) between();
      wait_for_dp();
      gradient.gradients(scores[pass], dp);
      if constexpr (kConfig.sums_bias) {
        // P is packed first, to free its registers.
        gradient.pack_kept(scores[pass], p.pairs);
        ptx::pin(p.pairs);
        add_bias_gradient(bias_sums, info, first_key_, dp);
      }
      if constexpr (!kConfig.sums_lookups) pack_fragment<kType>(dp, ds.pairs);
      if constexpr (kDv && !kConfig.sums_bias) gradient.pack_kept(scores[pass], p.pairs);
      if constexpr (kConfig.sums_lookups) {
        if constexpr (kDv) ptx::pin(p.pairs);
        const FragmentCorner corner{work_tile_.sequence.index, info.head, first_key_, info.query};
        lookups.add(params_, lookup_sums, corner, rules, dp, memory);
        pack_fragment<kType>(dp, ds.pairs);
      }
    }
  }

 private:
  using Gradient = ScoreGradient<kScores, kPassQueries, kConfig.lse_in_gemm>;
  using Rules = Gradient::Rules;

  template <int kCount>
  RAPT_INLINE void issue_scores(float (&scores)[kCount], const QueryStages& stages,
                                const ColumnAdder& adder) const {
    ptx::wgmma_fence();
    k_.gemm(scores, Operand<kQTile, Over::columns>(shared_.q(stages.q)));
    if constexpr (kConfig.lse_in_gemm) adder.add(scores, shared_.lse_operand(stages.q));
    ptx::wgmma_commit();
  }

  RAPT_INLINE void issue_dp(float (&dp)[kPassQueries / 2], const QueryStages& stages,
                            const ColumnAdder& adder, int first) const {
    ptx::wgmma_fence();
    const Operand<kDoutTile, Over::columns> dout(shared_.dout(stages.dout), first);
    // ptxas 13.0 would keep V's descriptors from one half to the next, in too many registers.
    const u32 zero = first > 0 ? ptx::opaque_one() - 1 : 0;
    const Operand<kVTile, Over::columns> v(v_ + zero, warp_ / 4 * kWarpgroupRows);
    gemm<kType, kConfig.value_dim>(dp, v, dout, false);
    if constexpr (kConfig.lse_in_gemm) {
      adder.add(dp,
                shared_.lse_operand(stages.q) + (kQueries + first) * sizeof(LseDeltaOperand::Row));
    }
    ptx::wgmma_commit();
  }

  [[nodiscard]] RAPT_INLINE Rules rules_of(const IterationInfo& info, IterationFlags flags,
                                           int first) const {
    const u32 own = flags.of(warp_ / 4);
    Rules rules(params_, work_tile_.sequence, info.head, first_key_, info.query + first,
                kConfig.indexed() ? own & kPartialByBand : own, dropout_key_);
    if constexpr (kConfig.indexed()) {
      if ((own & kPartialByMask) != 0) rules.mask_by(info.mask_tiles[warp_ / 4]);
    }
    return rules;
  }

  [[nodiscard]] RAPT_INLINE const LseDeltaTile& lse_delta_of(const QueryStages& stages) const {
    return ptx::shared_object<const LseDeltaTile>(shared_.lse_delta(stages.q));
  }

  [[nodiscard]] RAPT_INLINE BiasTile bias_of(const QueryStages& stages, int first) const {
    return {kBiasTile, shared_.bias(stages.q), first, warp_ * kWarpRows};
  }

  const ScoreParams& params_;
  const Shared& shared_;
  const WorkTile& work_tile_;
  int warp_;
  int first_key_;
  u64 dropout_key_;
  KeyOperand k_;
  u32 v_;
  u32 halves_ = ColumnAdder::opaque_halves();
};

}  // namespace rapt::cuda::hopper
