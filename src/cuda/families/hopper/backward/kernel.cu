// Attention backward on Hopper.
//
// A work tile is one tile of keys of one KV head, whose dK and dV stay in registers. A mainloop
// iteration takes 64 queries of one query head, recomputes their scores, and runs five GEMMs:
//
//   S^T = K Q^T    dP^T = V dO^T    dV += P^T dO    dK += dS^T Q    dQ += dS K
//
// From FlashAttention-3 come the warp roles, the transposed scores (which leave P^T and dS^T in
// registers as operands), dS in shared memory, and TMA's reduce-add for dQ. These are new here:
//   - CTAs are persistent, and the mainloop covers a GQA group, whose dK and dV are summed on chip.
//   - No kernels clear or convert dQ: see tiles/ordered_sum.cuh.
//   - The dQ GEMM runs one iteration late, so consumers do not wait for each other.
//   - The tensor cores subtract LSE and delta: see scores.cuh.
//
// Roles. In the first warpgroup, one or two warps fetch work tiles and load by TMA (producer.cuh),
// and the others send dQ to global memory (dq_writer.cuh). One to three consumer warpgroups have 64
// keys each (consumer.cuh). plan.cpp gives the reasons for the tile sizes.
//
// Shared memory (`BackwardConfig::shared_map`) is pipelines, whose stages each have a full and an
// empty barrier. Producers fill those for work tiles, K, V, dO and Q (with LSE, delta and bias),
// and consumers release them. Consumers both fill and release the one for dS. There are also two
// buffers for dQ, and the `IterationInfo` of the latest iterations.

#include "cuda/families/hopper/backward/consumer.cuh"
#include "cuda/families/hopper/backward/producer.cuh"

namespace rapt::cuda::hopper {

extern "C" __global__ void __launch_bounds__(kConfig.threads(), kConfig.groups.blocks_per_sm())
    rapt_hopper_backward(const __grid_constant__ BackwardParams params) {
  run_roles<kConfig.groups>(
      [&] {
        if (params.concurrent) ptx::acquire_published();
        constexpr int kWarps = kConfig.groups.consumer_warps();
        const Shared shared;
        shared.work_pipeline.initialise(1, kWarps);
        shared.info_pipeline.initialise(1, 1);
        shared.k_pipeline.initialise(1, kWarps);
        shared.v_pipeline.initialise(1, kWarps);
        shared.q_pipeline.initialise(1, kWarps);
        shared.dout_pipeline.initialise(1, kWarps);
        shared.ds_pipeline.initialise(kWarps, kWarps);
        shared.ready_pipeline.initialise(1, 1);
        shared.slice_pipeline.initialise(4, 1);
        shared.load_counts() = {};
        ptx::prefetch_tensormap(params.q.map);
        ptx::prefetch_tensormap(params.k.map);
        ptx::prefetch_tensormap(params.v.map);
        ptx::prefetch_tensormap(params.dout.map);
      },
      [&](int warp) {
        if (warp < kConfig.producers()) {
          Producer(params, warp).run();
          if (params.concurrent) ptx::follow_previous_kernel();
        } else if constexpr (kDk) {
          run_dq_writer(params, warp - kConfig.producers());
        }
      },
      [&](int warp) { Consumer(params, warp).run(); }, !params.concurrent);
}

}  // namespace rapt::cuda::hopper
