// Attention forward on Hopper for heads of up to 576 and values of up to 512: wide heads, latent
// attention (MLA), and lists of chosen keys.
//
// 64 rows of O take half of an SM's registers, so a work tile has 64 rows, and the warpgroups
// divide the work by GEMM, not by rows. The rows are 64 queries of one head or, where many heads
// have one key head, heads of up to four queries. With one query, any list of keys is a dense
// product.
//
//   Warps     File            Role
//   0 to 2    loader.cuh      load Q, K and V
//   3         scheduler.cuh   finds work tiles, and tells the loaders where each tile's rows lie
//   4 to 7    scorer.cuh      S = Q K^T and the softmax, with half of Q in registers
//   8 to 15   summer.cuh      O += P V, 256 columns for each warpgroup, and the epilogue
//
// K comes in half tiles through one pipeline. If V is a view of K, the summers read the same
// stages. The scorer holds the second summer back until its next Q K^T is nearly done, so that the
// tensor cores have work during its softmax. The first summer starts earlier, and frees its stage
// for the next load.

#include "cuda/families/latent/loader.cuh"
#include "cuda/families/latent/scheduler.cuh"
#include "cuda/families/latent/scorer.cuh"
#include "cuda/families/latent/summer.cuh"

namespace rapt::cuda::hopper::latent {
namespace {

RAPT_INLINE void set_up() {
  constexpr int kRowReaders = 4;  // The scorer, or a summer.
  const Shared shared;
  shared.work_pipeline.initialise(1, kLoaderWarps + ForwardConfig::groups.consumer_warps());
  shared.feed_pipeline.initialise(1, kLoaderWarps);
  shared.q_pipeline.initialise(1, 4);
  shared.k_pipeline.initialise(kKeyWarps, kRowReaders);
  shared.tail_pipeline.initialise(kKeyWarps, kRowReaders);
  for (int half = 0; !kSharesRows && half < 2; ++half)
    shared.v_pipeline(half).initialise(1, kRowReaders);
  shared.probability_pipeline.initialise(4, 8);
  shared.second_pipeline.initialise(4, 1);
}

RAPT_INLINE void produce(const LatentParams& params, int warp) {
  if (warp == kLoaderWarps) return Scheduler(params).run();
  if (warp < kKeyWarps) return Loader(params).load_keys();
  if (!kSharesRows && warp == 1) return Loader(params).load_values<0>();
  if (!kSharesRows) Loader(params).load_values<1>();
}

RAPT_INLINE void consume(const LatentParams& params, int warp) {
  if (warp < 4) return Scorer(params, warp).run();
  Summer(params, (warp - 4) % 8U).run();
}

}  // namespace

extern "C" __global__ void __launch_bounds__(ForwardConfig::threads(), 1)
    rapt_latent_forward(const __grid_constant__ LatentParams params) {
  run_roles<ForwardConfig::groups>(
      set_up, [&](int warp) { produce(params, warp); }, [&](int warp) { consume(params, warp); });
}

}  // namespace rapt::cuda::hopper::latent
