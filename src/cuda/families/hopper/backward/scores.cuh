// The first half of a step: the products S' = K Q' and dP' = V dO', and from them P' and dS'.
//
// A product of 64 x 64 with both operands in shared memory takes all of that memory's bandwidth,
// and other accesses wait behind it. Two things here spare it. Whatever registers are left hold
// columns of K. And the numbers that each query subtracts from its column, which every thread
// would otherwise load, ride in the products as 16 more terms.
#pragma once

#include "cuda/families/hopper/backward/shared.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/score_gradient.cuh"

namespace rapt::cuda::hopper {

/// A consumer's 64 rows of K as the left operand, with the first `kHeld` steps of 16 columns
/// in registers.
template <Scalar kType, TileShape kShape, int kColumns, int kHeld>
class KeyOperand {
 public:
  RAPT_INLINE KeyOperand(u32 tile, int warp) : shared_(tile, warp / 4 * kWarpgroupRows) {
    const int lane = ptx::lane_here();
#pragma unroll
    for (int step = 0; step < kHeld; ++step) {
      const ptx::Words block =
          ptx::ldmatrix(tile + kShape.offset(warp * kWarpRows + matrix_lane_row(lane),
                                             16 * step + matrix_lane_column(lane)));
#pragma unroll
      for (int i = 0; i < 4; ++i) held_.pairs[4 * step + i] = block.word[i];
    }
  }

  /// Starts d = this B.
  template <int kCount, class B>
  RAPT_INLINE void gemm(float (&d)[kCount], const B& b) const {
#pragma unroll
    for (int step = 0; step < ceil_div(kColumns, 16); ++step) {
      if (step < kHeld) {
        multiply_step<kType>(d, held_, b, step, step > 0);
      } else {
        multiply_step<kType>(d, shared_, b, step, step > 0);
      }
    }
  }

 private:
  Operand<kShape, Over::columns> shared_;
  PackedFragment<16 * max(kHeld, 1)> held_{};
};

/// Adds a number to each column of a product: a matrix of 0.5s times its `LseDeltaOperand`, twice
/// over.
class ColumnTerms {
 public:
  /// 0.5 twice, in bfloat16. Told that they are constant, ptxas 13.0 would give each product
  /// registers of its own for them.
  static RAPT_INLINE u32 hidden_halves() {
    return 0x3f003f00 | ptx::zero_after(__uint_as_float(ptx::thread_here()));
  }

  /// Call it before the products' fence. Clearing bits that are 0 makes four values of one.
  explicit RAPT_INLINE ColumnTerms(u32 halves) {
    u32 fresh[] = {halves};
    ptx::pin(fresh);
#pragma unroll
    for (int i = 0; i < 4; ++i) halves_[i] = fresh[0] & ~(1U << i);
    ptx::pin(halves_);
  }

  /// The descriptor has no swizzle, and the same 8 terms for both halves of the 16.
  template <int kCount>
  RAPT_INLINE void add(float (&d)[kCount], u32 first_row) const {
    constexpr u64 kEightRowStride = 8;
    ptx::Wgmma<2 * kCount>::template run<Scalar::bfloat16, false>(
        d, halves_, kEightRowStride << 32 | first_row / 16, true);
  }

 private:
  u32 halves_[4];
};

/// It lasts for one item.
template <BackwardConfig kConfig>
class StepScores {
 public:
  using Shared = BackwardShared<kConfig>;
  static constexpr int kPasses = kConfig.halves ? 2 : 1;
  static constexpr int kPassQueries = BackwardConfig::kQueries / kPasses;
  using Fragment = PackedFragment<kPassQueries>;

  RAPT_INLINE StepScores(const ScoreParams& params, const Shared& shared, const Stage& k_stage,
                         const Stage& v_stage, int warp, int first_key, u64 dropout_key)
      : params_(params),
        shared_(shared),
        warp_(warp),
        first_key_(first_key),
        dropout_key_(dropout_key),
        k_(shared.k(k_stage), warp),
        v_(shared.v(v_stage)) {}

  /// P after dropout, for a kernel that makes only dV.
  RAPT_INLINE void probabilities(const WorkTile& work_tile, const StepStages& stages,
                                 const QueryStep& step, StepFlags flags, Fragment& kept) const {
    float scores[kQueries / 2] = {};
    start_scores(scores, stages, ColumnTerms(halves_));
    const Rules rules = rules_of(work_tile, step, flags, 0);
    const Gradient gradient(rules, shared_.record_in(stages.q), flags.shifted());
    ptx::wgmma_wait<0>();
    ptx::pin(scores);
    gradient.probabilities(scores, bias_of(stages, 0), params_.scale_log2);
    gradient.pack_kept(scores, kept.pairs);
  }

  /// P after dropout, and dS, of the last pass's queries. With two passes, `use_first()` finds
  /// those of the first there, and starts their products. `between()` runs after the first
  /// exponentials. If it has a branch, ptxas 13.0 cannot move the wait for dP ahead of them.
  template <class UseFirst, class Between>
  RAPT_INLINE void gradients(const WorkTile& work_tile, const StepStages& stages,
                             const QueryStep& step, StepFlags flags, Fragment& kept, Fragment& ds,
                             UseFirst use_first, Between between) const {
    const ColumnTerms terms(halves_);
    float scores[kPasses][kPassQueries / 2] = {};
    auto& all_scores = reinterpret_cast<float(&)[kQueries / 2]>(scores);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int first = pass * kPassQueries;
      float dp[kPassQueries / 2] = {};
      if constexpr (kConfig.dp_first()) {
        start_dp(dp, stages, terms, first);
        stages.q.wait_until_full();
        start_scores(all_scores, stages, terms);
      } else {
        if (pass == 0) start_scores(all_scores, stages, terms);
        if (pass == 0 && !kConfig.joint()) stages.dout.wait_until_full();
        start_dp(dp, stages, terms, first);
      }
      if (pass > 0) use_first();

      const Rules rules = rules_of(work_tile, step, flags, first);
      Gradient gradient(rules, shared_.record_in(stages.q), flags.shifted(), first);
      constexpr bool kDpLater = !kConfig.dp_first() && !Gradient::kNeedsDpFirst;
      if (pass == 0 || !kDpLater) ptx::wgmma_wait<kDpLater ? 1 : 0>();
      if (pass == 0) ptx::pin(all_scores);
      if constexpr (!kDpLater) ptx::pin(dp);
      gradient.probabilities(scores[pass], dp, bias_of(stages, first), params_.scale_log2);
      ptx::pin(scores[pass]);
      if (pass == 0) between();
      ptx::wgmma_wait<0>();
      ptx::pin(dp);
      gradient.gradients(scores[pass], dp);
      pack_fragment<kType>(dp, ds.pairs);
      if constexpr (kConfig.makes_dv) gradient.pack_kept(scores[pass], kept.pairs);
    }
  }

 private:
  static constexpr ScoreOptions kScores = kConfig.scores;
  static constexpr Scalar kType = kScores.type;
  static constexpr int kQueries = BackwardConfig::kQueries;

  using Gradient = ScoreGradient<kScores, kPassQueries, kConfig.folds>;
  using Rules = typename Gradient::Rules;

  RAPT_INLINE void start_scores(float (&scores)[kQueries / 2], const StepStages& stages,
                                const ColumnTerms& terms) const {
    ptx::wgmma_fence();
    k_.gemm(scores, Operand<Shared::kQ, Over::columns>(shared_.q(stages.q)));
    if constexpr (kConfig.folds) terms.add(scores, shared_.terms(stages.q));
    ptx::wgmma_commit();
  }

  RAPT_INLINE void start_dp(float (&dp)[kPassQueries / 2], const StepStages& stages,
                            const ColumnTerms& terms, int first) const {
    ptx::wgmma_fence();
    const Operand<Shared::kDout, Over::columns> dout(shared_.dout(stages.dout), first);
    // ptxas 13.0 would keep V's descriptors from one half to the next, in too many registers.
    const u32 zero = first > 0 ? ptx::hidden_one() - 1 : 0;
    const Operand<Shared::kV, Over::columns> v(v_ + zero, warp_ / 4 * kWarpgroupRows);
    gemm<kType, kConfig.value_dim>(dp, v, dout, false);
    if constexpr (kConfig.folds) {
      terms.add(dp, shared_.terms(stages.q) + (kQueries + first) * sizeof(LseDeltaOperand::Row));
    }
    ptx::wgmma_commit();
  }

  [[nodiscard]] RAPT_INLINE Rules rules_of(const WorkTile& work_tile, const QueryStep& step,
                                           StepFlags flags, int first) const {
    return {params_,     work_tile.sequence, step.head,
            first_key_,  step.query + first, flags.of(warp_ / 4),
            dropout_key_};
  }

  [[nodiscard]] RAPT_INLINE BiasTile bias_of(const StepStages& stages, int first) const {
    return {Shared::kBias, shared_.bias(stages.q), first, warp_ * kWarpRows};
  }

  const ScoreParams& params_;
  const Shared& shared_;
  int warp_;
  int first_key_;
  u64 dropout_key_;
  KeyOperand<kType, Shared::kK, kConfig.head_dim, kConfig.held_k> k_;
  u32 v_;
  u32 halves_ = ColumnTerms::hidden_halves();
};

}  // namespace rapt::cuda::hopper
