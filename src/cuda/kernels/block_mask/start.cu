// Writes what has to be in a block mask's buffer before its rows are built, and the summaries of
// its function. A CTA summarises 32 rows or columns of entries, and a warp one at a time.
//
// If the previous build can be copied, it does only that, and the rows kernel does nothing.

#include "cuda/kernels/block_mask/function.cuh"
#include "cuda/kernels/passes/elements.cuh"

namespace rapt::cuda {
namespace {

constexpr auto kConfig = RAPT_CONFIG(StartMaskConfig);
using Function = MaskFunction<kConfig.program>;
constexpr int kEntries = SparseMask::kGroupEntries;

template <MaskSide kSide>
RAPT_INLINE void summarise(const BlockMaskParams& params, u32 matrix, int group, int entries) {
  constexpr int kWarps = StartMaskConfig::kThreads / ptx::kWarpThreads;
  const Function function(params, matrix);
  const int end = min((group + 1) * kEntries, entries);
#pragma unroll 1
  for (int entry = group * kEntries + ptx::warp(); entry < end; entry += kWarps) {
    function.summarise<kSide>(params.builder.positions(kSide, entry),
                              params.builder.summary(matrix, kSide, entry));
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(StartMaskConfig::kThreads, 1)
    rapt_start_block_mask(const __grid_constant__ BlockMaskParams params) {
  const MaskBuilder& builder = params.builder;
  ptx::follow_previous_kernel();
  const i64 threads = i64{gridDim.x} * StartMaskConfig::kThreads;
  static_assert(StartMaskConfig::kThreads >= SparseMask::kFingerprintWords);
  const int word = static_cast<int>(threadIdx.x) % SparseMask::kFingerprintWords;
  if (builder.has_previous() && __syncthreads_count(!builder.previous_matches(word)) == 0)
    return builder.copy_previous(global_thread(), threads);

    // Unrolling would need a 64-bit division for the count, which takes longer than the stores.
#pragma unroll 1
  for (i64 step = global_thread(); step < builder.start_steps(); step += threads)
    builder.start(step);
  if constexpr (Function::kExists) {
    const MaskBits& grid = builder.mask.grid;
    if (grid.shape.elements() == 0) return;
    const int row_groups = ceil_div(grid.entry_rows(), kEntries);
    u32 matrix = blockIdx.x;
    const int part = divmod(matrix, row_groups + builder.groups());
    if (matrix >= grid.shape.matrices()) return;
    if (part < row_groups) return summarise<kQuerySide>(params, matrix, part, grid.entry_rows());
    summarise<kKeySide>(params, matrix, part - row_groups, grid.entry_columns());
    __syncthreads();
    static_assert(StartMaskConfig::kThreads >= ScoreNode::kNone);
    if (const int slot = static_cast<int>(threadIdx.x); slot < builder.summary_size[kKeySide])
      builder.summarise_group(matrix, part - row_groups, slot);
  }
}

}  // namespace rapt::cuda
