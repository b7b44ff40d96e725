// Attention forward on Hopper.
//
// Blocks are persistent. A work item is a slab of 64 queries for each consumer, all of one key
// head, and a step is one tile of its keys.
//
//   Warps         File            Job
//   0, up to 2    loader.cuh      loads K, V and the bias: by TMA, or by gathering from a cache
//   1 and 2       transposer.cuh  for fp8 products, transposes V
//   3             scheduler.cuh   finds items, skips what is hidden, and loads Q
//   4 on          attend*.cuh     each warpgroup does the products and the softmax of one slab
//
// Shared memory (ForwardConfig::shared_map) is rings of items, Q, K, V and bias. A slot's writers
// complete its full barrier, and every warp that reads it arrives on its empty one. The rings run
// on from item to item, so the next item's tiles load under this one's last steps.
//
// Blocks that ran out of items early would stand idle, so the last items are special: see
// `LastWave`. plan/hopper_forward.cpp gives the reasons for the tile sizes.

#include "cuda/families/hopper/forward/attend.cuh"
#include "cuda/families/hopper/forward/attend_float8.cuh"
#include "cuda/families/hopper/forward/loader.cuh"
#include "cuda/families/hopper/forward/scheduler.cuh"
#include "cuda/families/hopper/forward/transposer.cuh"

namespace rapt::cuda::hopper {

extern "C" __global__ void __launch_bounds__(kConfig.threads(), kConfig.groups.blocks_per_sm())
    rapt_hopper_forward(const __grid_constant__ ForwardParams params) {
  run_roles<kConfig.groups>(
      [&] {
        constexpr int kReaders = kConfig.groups.consumer_warps();
        if (params.concurrent) ptx::acquire_published();
        const Shared shared;
        shared.work_pipeline.initialise(1, kReaders + kLoaderWarps + kTransposerWarps);
        shared.q_pipeline.initialise(1, kReaders);
        shared.k_pipeline.initialise(kTileWriters, kReaders);
        shared.v_pipeline.initialise(kFp8 ? kTransposerWarps : kTileWriters, kReaders);
        shared.raw_pipeline.initialise(1, kTransposerWarps);
        shared.bias_pipeline.initialise(1, kReaders);
        ptx::prefetch_tensormap(params.q.map);
        if constexpr (!kConfig.gathers()) {
          ptx::prefetch_tensormap(params.k.map);
          ptx::prefetch_tensormap(params.v.map);
        }
      },
      [&](int warp) {
        if (warp == 3) return Scheduler(params).run();
        follow_previous_kernel(params);
        if (warp < kLoaderWarps) {
          Loader(params, warp).run();
        } else {
          transpose_values(warp - 1);
        }
      },
      [&](int warp) {
        follow_previous_kernel(params);
        Consumer consumer(params, warp);
        if constexpr (kFp8) {
          consumer.run<Float8Attention<>>();
        } else {
          consumer.run<Attention<>>();
        }
      },
      /*follows=*/false);
}

}  // namespace rapt::cuda::hopper
