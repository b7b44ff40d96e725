// Writes a block mask's fingerprint. Each CTA makes one of its words.

#include "cuda/kernels/block_mask/config.hpp"
#include "cuda/kernels/passes/elements.cuh"

namespace rapt::cuda {

extern "C" __global__ void __launch_bounds__(FingerprintConfig::kThreads, 1)
    rapt_block_mask_fingerprint(const __grid_constant__ FingerprintParams params) {
  constexpr int kThreads = FingerprintConfig::kThreads;
  static_assert(kThreads == ptx::kWarpThreads * ptx::kWarpThreads);
  __shared__ u64 of_warps[ptx::kWarpThreads];
  const auto sum_lanes = [](u64 own) {
    return ptx::scan_through_lane(own, [](u64 a, u64 b) { return a + b; });
  };
  const bool is_last_lane = ptx::lane() == ptx::kWarpThreads - 1;
  const int warp = ptx::warp();
  ptx::follow_previous_kernel();

  const Fingerprint& fingerprint = params.fingerprint;
  const u64 of_warp = sum_lanes(fingerprint.sum(global_thread(), fingerprint.chunks(),
                                                i64{SparseMask::kFingerprintWords} * kThreads));
  if (is_last_lane) of_warps[warp] = of_warp;
  __syncthreads();
  if (warp != 0) return;
  const u64 total = sum_lanes(of_warps[ptx::lane()]);
  if (is_last_lane) params.mask.fingerprint()[blockIdx.x] = total;
}

}  // namespace rapt::cuda
