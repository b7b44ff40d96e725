// Attention backward on Hopper.
//
// Blocks are persistent. A work item is one tile of keys of one key head, whose dK and dV stay in
// registers. A step is one tile of queries of one query head, so grouped heads are summed on chip.
// Each step recomputes the scores and forms five products:
//
//   S' = K Q'    dP' = V dO'    dV += P' dO    dK += dS' Q    dQ += dS K      (' transposes)
//
// Transposing the scores leaves P' and dS' in registers just as the next two products take them.
// dQ is summed over the blocks in global memory, as tiles/ordered_sum.cuh describes.
//
// Roles.
//   producer.cuh   one or two warps find items and load their tiles by TMA
//   consumer.cuh   one to three warpgroups, each with 64 keys of its own; scores.cuh is the first
//                  half of their step
//   dq_writer.cuh  two or three warps send dQ out
//
// Shared memory (BackwardConfig::shared_map) is rings for items, K, V, dO and steps (Q, the
// queries' record and the bias), which the producers fill and all consumer warps release; a ring
// for dS, which those all both fill and release; two buffers for dQ; and the producers' notes on
// the latest steps, which everyone reads.
//
// plan/hopper_backward.cpp gives the reasons for the tile sizes.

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
        } else if constexpr (kConfig.makes_dk_dq) {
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
