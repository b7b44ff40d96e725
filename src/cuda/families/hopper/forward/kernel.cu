// Attention forward on Hopper: O = softmax(Q K^T) V, and the LSE, for heads of up to 256.
//
// CTAs are persistent and warp-specialised. A work tile is one Q tile of 64 queries for each of 1
// to 4 consumer warpgroups, all of one KV head. A mainloop iteration takes one tile of K and V.
// plan.cpp gives the reasons for the number of consumers and the tile sizes.
//
//   Warps     File            Role
//   0 to 2    loader.cuh      load K, V and the bias: warp 0 by TMA, or all three by cp.async
//   1 and 2   transposer.cuh  transpose V, in fp8
//   3         scheduler.cuh   finds work tiles and their non-empty key tiles, and loads Q
//   4 on      mainloop*.cuh   consumers: both GEMMs, softmax and the epilogue of one Q tile each
//
// Under a sparse mask, the scheduler and the loader find the key tiles with sparse_walk.cuh.
//
// Shared memory (`ForwardConfig::shared_map`) holds a pipeline each for work descriptors, Q, K, V,
// untransposed fp8 V and the bias, and an output staging buffer for each consumer warp. A stage's
// writers complete its full mbarrier, and every warp that reads it arrives on its empty one. The
// pipelines never drain, so the next work tile loads during this one's last iterations and
// epilogue. Named barriers order the consumers' GEMMs, and let the loader wake the scheduler.
//
// From FlashAttention-3: warp specialisation, ping-pong, issuing Q K^T together with the previous
// P V, persistent CTAs that take the longest tiles first, GQA packing, and transposing fp8 V in the
// producer. New here: the speculative softmax, up to four consumers, a warp that prepares each work
// tile for the consumers, and splitting or sorting only the last wave (`LastWave`).

#include "cuda/families/hopper/forward/loader.cuh"
#include "cuda/families/hopper/forward/mainloop.cuh"
#include "cuda/families/hopper/forward/mainloop_fp8.cuh"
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
          consumer.run<Float8Mainloop<>>();
        } else {
          consumer.run<Mainloop<>>();
        }
      },
      /*follows=*/false);
}

}  // namespace rapt::cuda::hopper
