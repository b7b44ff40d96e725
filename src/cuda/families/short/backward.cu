// Attention backward on Hopper, for sequences whose keys all fit one tile.
//
// As in FlashAttention-2, a CTA holds K and V and loops over tiles of queries, here of 64. Unlike
// there, it has whole rows of scores, so it recomputes the softmax statistics and finds delta as
// the row sum of P dP. It needs no LSE, no pass before it and no atomics for dQ, and touches every
// tensor once. An iteration has three steps, with a CTA barrier between them:
//
//   1. S = Q K^T and dP = dO V^T, and each row's maximum and sums: see softmax_backward.cuh
//   2. P and dS, into the two scratch tiles of `SharedMap`
//   3. dQ = dS K, which is complete; dV += P^T dO and dK += dS^T Q, which stay in registers
//
// S, dP, dK and dV take two registers a thread for each key, so beyond about a hundred keys two
// warpgroups divide the keys. They exchange their row sums after step 1, and the first computes dQ
// while the second issues the loads (see loader.cuh). The steps do not overlap: up to 128 keys, all
// three take about as long as their memory traffic. Where the heads are too few to fill the GPU,
// work tiles split the queries, and sum_splits.cu adds up their dK and dV.

#include "cuda/families/short/key_gradient.cuh"
#include "cuda/families/short/softmax_backward.cuh"
#include "cuda/kernels/tiles/atomic_sum.cuh"

namespace rapt::cuda::short_keys {
namespace {

constexpr TileShape kScoreTile = kConfig.score_tile();

class Backward {
 public:
  explicit RAPT_INLINE Backward(const BackwardParams& params)
      : params_(params),
        loader_(params),
        scorer_(params.scores, loader_.work_at(0).first, warp_.row(), warp_.key()) {}

  RAPT_INLINE void run() {
    loader_.for_each_work_tile([&](u32 number, const BackwardWork& work) {
      Dk dk(warp_);
      Dv dv(warp_);
      const Sequence& sequence = work.first.sequence;
      QueryTile tile = work.first_queries();
      const int queries = ptx::uniform(sequence.q_rows);
      loader_.wait<kK>(number);
      loader_.wait<kV>(number);
#pragma unroll 1
      for (int left = ptx::uniform(work.iterations); left > 0; --left, ++iteration_) {
        if (has_given_rows(params_)) read_given_rows(reread(params_, iteration_), sequence, tile);
        Scores ds = {};
        compute_p_and_ds(number, sequence, tile, ds);
        gradient_gemms(number, sequence, tile, left == 1, ds, dk, dv);
        tile = tile.next(queries);
      }
      store_dk_dv(work, dk, dv);
    });
    ptx::bulk_wait_group_read();
    if constexpr (kConfig.bias_sums == BiasSums::in_registers) store_dbias(params_, warp_, dbias_);
  }

 private:
  using Dk = KeyGradient<kConfig.head_dim>;
  using Dv = KeyGradient<kConfig.value_dim>;

  /// Steps 1 and 2. They leave dS in `dp`.
  RAPT_INLINE void compute_p_and_ds(u32 number, const Sequence& sequence, QueryTile tile,
                                    Scores& dp) {
    float s_acc[kCount] = {};
    float dp_acc[kCount] = {};
    loader_.wait<kQ>(iteration_);
    ptx::wgmma_fence();
    gemm<kType, kConfig.head_dim>(s_acc, loader_.operand<kQ, Over::columns>(iteration_),
                                  loader_.operand<kK, Over::columns>(number, warp_.key()), false);
    ptx::wgmma_commit();
    gemm<kType, kConfig.value_dim>(dp_acc, loader_.operand<kDout, Over::columns>(iteration_),
                                   loader_.operand<kV, Over::columns>(number, warp_.key()), false);
    ptx::wgmma_commit();
    const auto rules = scorer_.rules(sequence, tile.head, tile.row + warp_.row());
    const int keys = kChunk < kCount ? ptx::uniform(sequence.k_rows) - warp_.key() : kKeys;

    ptx::wgmma_wait<1>();
    Scores p = {};
    read_accumulator(s_acc, p);
    scorer_.apply(rules, sequence, loader_.bias(iteration_, warp_.group(), warp_.row()), p);
    RowSoftmax softmax(params_, warp_, keys);
    softmax.exponentiate(p);

    // This passes at once, but keeps ptxas 13.0 from moving the wait for dP above the exp2s.
    loader_.wait<kQ>(iteration_);
    ptx::wgmma_wait<0>();
    read_accumulator(dp_acc, dp);
    rules.subtract_delta(dp, [](int) { return 0.0F; });  // Only dropout: delta is not known yet.
    softmax.sum_dp(p, dp);

    ptx::bulk_wait_group_read();  // The previous dK and dV have left the scratch tiles.
    __syncthreads();
    softmax.normalise(p, dp, [&](int first) {
      write_transposed<kScoreTile, 2 * kChunk>(
          ds_tile(), warp_.key() + 2 * first, warp_.row(),
          [&](int i) { return ptx::pack<kType>(dp[first + 2 * i], dp[first + 2 * i + 1]); });
    });
    u32 kept[decltype(rules)::kCount / 2];
    pack_fragment<kType>(p, kept);
    rules.drop(kept);
    write_transposed<kScoreTile, kKeys>(p_tile(), warp_.key(), warp_.row(),
                                        [&](int i) { return kept[i]; });
    ptx::fence_proxy_async();
    __syncthreads();
    loader_.refill_bias();
  }

  static RAPT_INLINE void read_accumulator(float (&finished)[kCount], Scores& values) {
    ptx::pin(finished);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = finished[i];
  }

  /// Issues a GEMM's MMAs, one for each 16 of the `depth` in use. It goes backwards, since ptxas
  /// 13.0 adds an empty wgmma to a group whose last one is conditional.
  template <int kDepth, class Issue>
  static RAPT_INLINE void issue_gemm(int depth, Issue issue) {
#pragma unroll
    for (int block = kDepth / 16 - 1; block >= 0; --block) {
      if (block > 0 && 16 * block >= depth) continue;
      ptx::wgmma_fence();
      issue(block);
    }
    ptx::wgmma_commit();
  }

  /// Step 3.
  RAPT_INLINE void gradient_gemms(u32 number, const Sequence& sequence, QueryTile tile, bool last,
                                  const Scores& ds, Dk& dk, Dv& dv) {
    const int queries = ptx::uniform(sequence.q_rows) - tile.row;
    const auto issue_dk_dv = [&] {
      issue_gemm<kWarpgroupRows>(queries, [&](int block) {
        dv.add(p_tile(), loader_.tile<kDout>(iteration_), block);
        dk.add(ds_tile(), loader_.tile<kQ>(iteration_), block);
      });
    };
    const auto start_loads = [&] {
      if constexpr (kConfig.q_refill_lag() > 0) loader_.refill_q(iteration_ - 1);
      if (last) loader_.refill<kV>(number);
    };

    dk.pin();
    dv.pin();
    if (warp_.group() == 0) {
      float dq[kConfig.head_dim / 2] = {};
      const Operand<kScoreTile, Over::rows> ds_operand(ds_tile());
      const auto k = loader_.operand<kK, Over::rows>(number);
      if constexpr (kChunk < kCount) {
        ptx::pin(dq);
        issue_gemm<kConfig.keys()>(ptx::uniform(sequence.k_rows), [&](int block) {
          hopper::multiply_step<kType>(dq, ds_operand, k, block, true);
        });
      } else {
        ptx::wgmma_fence();
        gemm<kType, kConfig.keys()>(dq, ds_operand, k, false);
        ptx::wgmma_commit();
      }
      issue_dk_dv();
      const RowSpan rows = RowSpan::of(reread(params_.dq, iteration_), 2, sequence.batch, tile.head,
                                       sequence.q_start, sequence.q_rows, tile.row + warp_.row(),
                                       {0, kConfig.head_dim});
      if constexpr (kConfig.warpgroups == 1) start_loads();
      add_dbias(sequence, tile, ds);
      ptx::wgmma_wait<1>();
      ptx::pin(dq);
      const u32 staging = base_ + kShared.staging + warp_.index * kStoreStaging.bytes();
      store_fragment<kType>(rows, staging, dq, params_.scores.rule.scale);
      ptx::wgmma_wait<0>();
    } else {
      issue_dk_dv();
      start_loads();
      add_dbias(sequence, tile, ds);
      ptx::wgmma_wait<0>();
    }
    dk.pin();
    dv.pin();
    if (last || kConfig.q_refill_lag() == 0) __syncthreads();
    if constexpr (kConfig.q_refill_lag() == 0) loader_.refill_q(iteration_);
    if (last) loader_.refill<kK>(number);
  }

  RAPT_INLINE void store_dk_dv(const BackwardWork& work, const Dk& dk, const Dv& dv) const {
    const float dk_factor = params_.scores.rule.scale;
    const float dv_factor = kConfig.scores.dropout ? params_.scores.dropout.keep_scale : 1;
    if constexpr (kConfig.split) {
      const BackwardParams& params = reread(params_, iteration_);
      dk.store_partial(params.dk_partials, work, params.group, dk_factor);
      dv.store_partial(params.dv_partials, work, params.group, dv_factor);
    } else {
      dk.write_shared(ds_tile(), dk_factor);
      dv.write_shared(p_tile(), dv_factor);
      ptx::fence_proxy_async();
      __syncthreads();
      if (loader_.issues(kK)) {
        store_by_tma<kConfig.k_tile()>(ds_tile(), params_.dk, work.transfers[kDk].place);
      } else if (loader_.issues(kV)) {
        store_by_tma<kConfig.v_tile()>(p_tile(), params_.dv, work.transfers[kDv].place);
      }
    }
  }

  /// The tile is in use until this warp's `bulk_wait_group_read`.
  template <TileShape kTile>
  static RAPT_INLINE void store_by_tma(u32 tile, const Source& to, const Place& place) {
    hopper::in_one_lane([&] {
      hopper::MappedRows(to, place).store<kTile>(tile, 0);
      ptx::bulk_commit_group();
    });
  }

  /// Sums dS over the iterations that share a bias: see `BiasSums`.
  RAPT_INLINE void add_dbias(const Sequence& sequence, QueryTile tile, const Scores& ds) {
    if constexpr (kConfig.bias_sums == BiasSums::in_registers) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) dbias_[i] += ds[i];
    } else if constexpr (kConfig.bias_sums == BiasSums::in_l2) {
      if (tile.row + warp_.row() >= ptx::uniform(sequence.q_rows)) return;
      const Strided& sums = reread(params_.bias_sums, iteration_);
      float* const own =
          sums.at<float>(sums.offset(sequence.batch, tile.head, tile.row / kWarpgroupRows)) +
          bias_sum_offset(warp_.key(), ptx::thread_here() % ptx::kWarpgroupThreads);
      const bool may_be_tiny = kType == Scalar::bfloat16 && are_all_tiny(__float_as_uint(ds[0]));
      float terms[kCount];  // `ds` may have more registers, for which the sums have no room.
#pragma unroll
      for (int i = 0; i < kCount; ++i) terms[i] = ds[i];
      add_atomically<4>(terms, may_be_tiny, [&](int i) { return own + bias_sum_offset(2 * i, 0); });
    }
  }

  [[nodiscard]] RAPT_INLINE u32 p_tile() const { return base_ + kShared.scratch; }
  [[nodiscard]] RAPT_INLINE u32 ds_tile() const {
    return p_tile() + kConfig.scratch_tile().bytes();
  }

  const BackwardParams& params_;
  u32 base_ = ptx::dynamic_shared();
  WarpTile warp_;
  Loader<kConfig, BackwardParams, BackwardWork> loader_;
  Scorer<kTiling> scorer_;
  u32 iteration_ = 0;
  float dbias_[kCount] = {};
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), kConfig.blocks_per_sm)
    rapt_short_backward(const __grid_constant__ BackwardParams params) {
  Backward(params).run();
}

}  // namespace rapt::cuda::short_keys
