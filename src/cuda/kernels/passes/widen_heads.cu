// Copies from fp8 to bfloat16 the heads whose `RowNorms` exceed the limit.

#include "cuda/kernels/passes/head_parts.cuh"
#include "cuda/kernels/passes/widen_fp8.cuh"

namespace rapt::cuda {
namespace {

constexpr auto kConfig = RAPT_CONFIG(WidenHeadsConfig);

/// Of q, k or v. `rows` count from `start`.
template <int kWhich, int kColumns>
RAPT_INLINE void widen(const WidenHeadsParams& params, BatchIndex batch, int head, int start,
                       Range rows) {
  constexpr u32 kVectors = kColumns / 8;  // In a row.
  constexpr u32 kLoads = 4;               // In flight, in each lane.
  constexpr int kMostRows = 1 << 20;      // At a time, so that their vectors count in 32 bits.
  const Strided& narrow = params.narrow[kWhich];
  const Strided& wide = params.wide[kWhich];
#pragma unroll 1
  for (int row = rows.begin; row < rows.end; row += kMostRows) {
    const u8* const from = narrow.at<u8>(narrow.offset(batch, head, start + row));
    u16* const to = wide.at<u16>(wide.offset(batch, head, start + row));
    const u32 count = min(rows.end - row, int{kMostRows}) * kVectors;
#pragma unroll 1
    for (u32 first = ptx::lane(); first < count; first += kLoads * ptx::kWarpThreads) {
      const auto offset = [&](const Strided& tensor, u32 index) {
        return index / kVectors * tensor.row + index % kVectors * 8;
      };
      uint2 bytes[kLoads];
#pragma unroll
      for (u32 i = 0; i < kLoads; ++i) {
        const u32 index = min<u32>(first + i * ptx::kWarpThreads, count - 1);
        bytes[i] = *reinterpret_cast<const uint2*>(from + offset(narrow, index));
      }
#pragma unroll
      for (u32 i = 0; i < kLoads; ++i) {
        const u32 index = first + i * ptx::kWarpThreads;
        if (index < count) ptx::st_global_v4(to + offset(wide, index), widen_eight(bytes[i]));
      }
    }
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(WidenHeadsConfig::kThreads, 1)
    rapt_widen_heads(const __grid_constant__ WidenHeadsParams params) {
  // The next kernel waits for this one, so its launch may overlap the previous kernel too.
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  ptx::delay_for_tests();
  if (!params.guard.passes()) return;
  for_each_part(params.parts, [&](const HeadPart& part) {
    if (params.norms[part.norms_index()].exceeded == 0) return;
    const Sequence& sequence = part.work_tile.sequence;
    widen<0, kConfig.head_dim>(params, sequence.batch, part.work_tile.head, sequence.q_start,
                               part.queries());
    if constexpr (kConfig.value_dim > 0) {
      // Hidden keys too: they may share a tile with visible ones, and must not be NaN.
      const Range keys = part.share_of({0, sequence.k_rows});
      widen<1, kConfig.head_dim>(params, sequence.batch, part.kv_head(), sequence.k_start, keys);
      widen<2, max(kConfig.value_dim, 8)>(params, sequence.batch, part.kv_head(), sequence.k_start,
                                          keys);
    }
  });
}

}  // namespace rapt::cuda
