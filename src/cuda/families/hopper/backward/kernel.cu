// Attention backward on Hopper.
//
// A work tile is one tile of keys of one key head, whose dK and dV stay in registers. A mainloop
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
// and consumers release them. Consumers both fill and release that for dS. There are also two
// buffers for dQ, and the `IterationInfo` of the latest iterations.

#include "cuda/families/hopper/backward/consumer.cuh"
#include "cuda/families/hopper/backward/producer.cuh"

namespace rapt::cuda::hopper {

constexpr auto kBackward = RAPT_CONFIG(BackwardConfig);

template <BackwardConfig kConfig>
RAPT_INLINE void backward(const BackwardParams& params) {
  run_roles<kConfig.groups>(
      [&] {
        if (params.concurrent) ptx::acquire_published();
        BackwardShared<kConfig>().initialise();
        ptx::prefetch_tensormap(params.q.map);
        ptx::prefetch_tensormap(params.k.map);
        ptx::prefetch_tensormap(params.v.map);
        ptx::prefetch_tensormap(params.dout.map);
      },
      [&](int warp) {
        if (warp < kConfig.producers()) {
          BackwardProducer<kConfig>(params, warp).run();
          if (params.concurrent) ptx::follow_previous_kernel();
        } else if constexpr (kConfig.computes_dk_dq) {
          DqWriter<kConfig>(params).run(warp - kConfig.producers());
        }
      },
      [&](int warp) { BackwardConsumer<kConfig>(params, warp).run(); }, !params.concurrent);
}

extern "C" __global__ void __launch_bounds__(kBackward.threads(), kBackward.groups.blocks_per_sm())
    rapt_hopper_backward(const __grid_constant__ BackwardParams params) {
  backward<kBackward>(params);
}

}  // namespace rapt::cuda::hopper
