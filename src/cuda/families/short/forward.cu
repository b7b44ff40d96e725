// Attention forward on Hopper, for sequences whose keys all fit one tile.
//
// Such calls are bound by memory, so this kernel has none of FlashAttention-3's warp specialisation
// or ping-pong, and needs no online softmax. A CTA is one warpgroup. It holds the K and V of one
// head, and in each iteration computes 64 queries, the rows of one wgmma. Several CTAs share an SM
// and hide each other's latencies. Each refills a stage as soon as it has read it for the last
// time. No tile holds two sequences, so a NaN in one cannot reach another.
//
// loader.cuh has the barrier protocol, and `SharedMap` the shared memory.

#include "cuda/families/short/loader.cuh"
#include "cuda/families/short/scorer.cuh"

namespace rapt::cuda::short_keys {
namespace {

constexpr auto kConfig = RAPT_CONFIG(ForwardConfig);
constexpr Tiling kTiling = kConfig;
constexpr Scalar kType = kConfig.scores.type;
constexpr int kKeys = kConfig.keys();
constexpr bool kTiledBias = kConfig.bias_tile().bytes() > 0;
constexpr u32 kStaging = kConfig.shared_map(false).staging;

RAPT_INLINE RowTargets moved_down(RowTargets targets, const RowResults& results, u32 rows) {
  targets.out += rows * results.out.row * bytes_of(kType);
  targets.residual += rows * results.residual.row;
  targets.stats += rows;
  targets.lse += rows * results.lse.row;
  targets.rows -= rows;
  return targets;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), kConfig.blocks_per_sm)
    rapt_short_forward(const __grid_constant__ ForwardParams params) {
  const int warp = ptx::warp();
  Loader<kConfig, ForwardParams, ForwardWork> loader(params);
  const Scorer<kTiling> scorer(params.scores, loader.work_at(0).first, warp * kWarpRows, 0);
  u32 iteration = 0;

  loader.for_each_work_tile([&](u32 number, const ForwardWork& work) {
    const Sequence& sequence = work.first.sequence;
    loader.wait<kK>(number);
    int tile_row = ptx::uniform(work.first.tile) * kWarpgroupRows;
#pragma unroll 1
    for (int left = ptx::uniform(work.iterations); left > 0;
         --left, ++iteration, tile_row += kWarpgroupRows) {
      const bool last = left == 1;
      const int row = tile_row + warp * kWarpRows;
      const bool has_queries = row < ptx::uniform(sequence.q_rows);

      float scores[kKeys / 2] = {};
      loader.wait<kQ>(iteration);
      ptx::wgmma_fence();
      gemm<kType, kConfig.head_dim>(scores, loader.operand<kQ, Over::columns>(iteration),
                                    loader.operand<kK, Over::columns>(number), false);
      ptx::wgmma_commit();
      const auto rules = scorer.rules(sequence, work.first.head, row);
      ptx::wgmma_wait<0>();
      ptx::pin(scores);
      const BiasTile bias = loader.bias(iteration, 0, warp * kWarpRows);
      if (kTiledBias && has_queries) scorer.apply(rules, sequence, bias, scores);
      __syncthreads();
      loader.refill_q(iteration);
      loader.refill_bias();
      if (last) loader.refill<kK>(number);

      OnlineSoftmax<kType> softmax;
      PackedFragment<kKeys> probabilities{};
      if (has_queries) {
        if (!kTiledBias) scorer.apply(rules, sequence, bias, scores);
        MaxScores<kConfig.scores> max_scores;
        max_scores.add(scores);
        max_scores.write(params.max_scores, params.scores, sequence, work.first.head, row);
        softmax.only_tile(scores, params.scores.scale_log2);
      }
      pack_fragment<kType>(scores, probabilities.pairs);
      rules.drop(probabilities.pairs);

      float out[kConfig.value_dim / 2] = {};
      ptx::pin(probabilities.pairs);
      loader.wait<kV>(number);
      ptx::wgmma_fence();
      gemm<kType, kKeys>(out, probabilities, loader.operand<kV, Over::rows>(number), false);
      ptx::wgmma_commit();
      const RowResults& results = reread(params.results, row);
      const RowWriter<kType> writer(results, moved_down(work.targets, results, row),
                                    kConfig.value_dim, softmax);
      ptx::wgmma_wait<0>();
      ptx::pin(out);
      if (last) {
        __syncthreads();
        loader.refill<kV>(number);
      }
      writer.write(out, ptx::dynamic_shared() + kStaging + warp * kStoreStaging.bytes());
    }
  });
}

}  // namespace rapt::cuda::short_keys
