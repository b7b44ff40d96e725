// Builds the `QueryIndex` of a sparse mask. A CTA takes one line: its warps find the words, with a
// lane for each bit, and then one of them adds the running counts.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/ptx/warp.cuh"

namespace rapt::cuda {

extern "C" __global__ void __launch_bounds__(IndexQueriesConfig::kThreads)
    rapt_index_queries(const __grid_constant__ IndexQueriesParams params) {
  constexpr int kWarps = IndexQueriesConfig::kThreads / ptx::kWarpThreads;
  const SparseMask& mask = params.mask;
  const QueryIndex& index = params.index;
  u32 group = blockIdx.x;
  const int key_tile = divmod(group, index.key_tiles);
  const i64 first_matrix = i64{group} * index.heads_apart;
  QueryIndex::Word* const line = index.line(first_matrix, key_tile);
  const Range columns = Range{key_tile * params.entries, (key_tile + 1) * params.entries}.intersect(
      {0, mask.grid.entry_columns()});
  ptx::follow_previous_kernel();

#pragma unroll 1
  for (int word = ptx::warp(); word < index.line_words; word += kWarps) {
    u32 row = word * QueryIndex::kWordBits + ptx::lane();
    const i64 matrix = first_matrix + divmod(row, index.heads_apart);
    u32 flags = 0;
    if (static_cast<int>(row) < mask.grid.entry_rows()) {
      const SparseMask::Row own = mask.row(matrix, row);
      const Range listed = columns.intersect(own.columns);
#pragma unroll 1
      for (int column = listed.begin; column < listed.end; ++column)
        flags |= mask.entry(own, column);
    }
    const u32 bits = ptx::ballot((flags & kAnyVisible) != 0);
    if (ptx::lane() == 0) line[word].bits = bits;
  }
  __syncthreads();
  if (ptx::warp() > 0) return;

  u32 earlier = 0;
#pragma unroll 1
  for (int first = 0; first < index.line_words; first += ptx::kWarpThreads) {
    const int word = first + ptx::lane();
    const u32 own = word < index.line_words ? __popc(line[word].bits) : 0;
    const u32 through = earlier + ptx::scan_through_lane(own, [](u32 a, u32 b) { return a + b; });
    if (word < index.line_words) line[word].before = through - own;
    earlier = ptx::shfl(through, ptx::kWarpThreads - 1);
  }
}

}  // namespace rapt::cuda
