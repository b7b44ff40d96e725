// Attention forward on Hopper, for sequences whose keys all fit one tile.
//
// Such calls are bound by memory, so this kernel has none of FlashAttention-3's warp specialisation
// or ping-pong, and needs no online softmax. A CTA is one warpgroup. It holds the K and V of one
// head, and in each iteration computes 64 queries, the rows of one wgmma. Several CTAs share an SM
// and hide each other's latencies. Each refills a stage as soon as it has read it for the last
// time. No tile holds two sequences, so a NaN in one cannot reach another.
//
// loader.cuh has the barrier protocol, and `ForwardConfig::SharedMap` the shared memory.

#include "cuda/families/short/loader.cuh"
#include "cuda/families/short/scorer.cuh"

namespace rapt::cuda::short_keys {
namespace {

constexpr auto kConfig = RAPT_CONFIG(ForwardConfig);
constexpr Tiling kTiling = kConfig;
constexpr Scalar kType = kConfig.scores.type;
constexpr int kKeys = kConfig.keys();
constexpr bool kTiledBias = kConfig.bias_tile().bytes() > 0;
constexpr u32 kStaging = kConfig.shared_map().staging;

RAPT_INLINE RowTargets moved_down(RowTargets targets, const RowResults& results, u32 rows) {
  targets.out += rows * results.out.row * bytes_of(kType);
  targets.residual += rows * results.residual.row;
  targets.stats += rows;
  targets.lse += rows * results.lse.row;
  targets.rows -= rows;
  return targets;
}

class Forward {
 public:
  explicit RAPT_INLINE Forward(const ForwardParams& params)
      : params_(params),
        loader_(params),
        scorer_(params.scores, loader_.work_at(0).first, warp_row(), 0) {}

  RAPT_INLINE void run() {
    loader_.for_each_work_tile([&](u32 number, const ForwardWork& work) {
      loader_.wait<kK>(number);
      int row = ptx::uniform(work.first.tile) * kWarpgroupRows;
#pragma unroll 1
      for (int left = ptx::uniform(work.iterations); left > 0;
           --left, ++iteration_, row += kWarpgroupRows) {
        attend(number, work, row, left == 1);
      }
    });
  }

 private:
  RAPT_INLINE void attend(u32 number, const ForwardWork& work, int row, bool last) {
    const Sequence& sequence = work.first.sequence;
    row += warp_row();
    const bool busy = row < ptx::uniform(sequence.q_rows);
    float scores[kKeys / 2] = {};
    loader_.wait<kQ>(iteration_);
    ptx::wgmma_fence();
    gemm<kType, kConfig.head_dim>(
        scores, Operand<kConfig.q_tile(), Over::columns>(loader_.tile<kQ>(iteration_)),
        Operand<kConfig.k_tile(), Over::columns>(loader_.tile<kK>(number)), false);
    ptx::wgmma_commit();
    const auto rules = scorer_.rules(sequence, work.first.head, row);
    ptx::wgmma_wait<0>();
    ptx::pin(scores);
    const BiasTile bias = loader_.bias(iteration_, 0, warp_row());
    if (kTiledBias && busy) scorer_.apply(rules, sequence, bias, scores);
    __syncthreads();
    loader_.refill_q(iteration_);
    loader_.refill_bias();
    if (last) loader_.refill<kK>(number);

    OnlineSoftmax<kType> softmax;
    PackedFragment<kKeys> probabilities{};
    if (busy) {
      if (!kTiledBias) scorer_.apply(rules, sequence, bias, scores);
      float nothing_yet[4] = {};
      softmax.exact_tile(scores, nothing_yet, params_.scores.scale_log2);
    }
    pack_fragment<kType>(scores, probabilities.pairs);
    rules.drop(probabilities.pairs);

    float out[kConfig.value_dim / 2] = {};
    ptx::pin(probabilities.pairs);
    loader_.wait<kV>(number);
    ptx::wgmma_fence();
    gemm<kType, kKeys>(out, probabilities,
                       Operand<kConfig.v_tile(), Over::rows>(loader_.tile<kV>(number)), false);
    ptx::wgmma_commit();
    const RowResults& results = reread(params_.results, row);
    const RowWriter<kType> writer(results, moved_down(work.targets, results, row),
                                  kConfig.value_dim, softmax);
    ptx::wgmma_wait<0>();
    ptx::pin(out);
    if (last) {
      __syncthreads();
      loader_.refill<kV>(number);
    }
    writer.write(out, ptx::dynamic_shared() + kStaging + warp_ * kStoreStaging.bytes());
  }

  [[nodiscard]] RAPT_INLINE int warp_row() const { return warp_ * kWarpRows; }

  const ForwardParams& params_;
  int warp_ = ptx::warp();
  Loader<kConfig, ForwardParams, ForwardWork> loader_;
  Scorer<kTiling> scorer_;
  u32 iteration_ = 0;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), kConfig.blocks_per_sm)
    rapt_short_forward(const __grid_constant__ ForwardParams params) {
  Forward(params).run();
}

}  // namespace rapt::cuda::short_keys
