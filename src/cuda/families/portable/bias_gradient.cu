// The gradient of one bias on any GPU from compute capability 8.0 on. tiles/bias_gradient.cuh says
// how the work is divided. Each warp owns 16 queries. Shared memory holds one chunk each of Q, K, V
// and dO, with no pipelining: CTAs are small, so that those of an SM hide each other's loads.
// A tiled bias is the one to differentiate by, so all iterations have the same tile of it.

#include "cuda/families/portable/gemm.cuh"
#include "cuda/kernels/mma_sync/bias_tile.cuh"
#include "cuda/kernels/tiles/bias_gradient.cuh"

namespace rapt::cuda::portable {

constexpr auto kConfig = RAPT_CONFIG(BiasGradientConfig);
constexpr auto kMap = kConfig.shared_map();
constexpr ScoreOptions kScores = kConfig.scores;
constexpr int kThreads = kConfig.threads();
constexpr int kKeys = kConfig.keys();
constexpr TileShape kBias = kConfig.bias();
using Gemm = WarpGemm<kScores.type, kConfig.terms>;

extern "C" __global__ void __launch_bounds__(kThreads, kConfig.blocks_per_sm)
    rapt_portable_bias_gradient(const __grid_constant__ BiasGradientParams params) {
  ptx::follow_previous_kernel();
  if (!params.guard.passes()) return;
  const BiasWorkTile<kConfig.queries(), kKeys, kConfig.variable> work_tile(params.work, blockIdx.x);
  const Operand<kConfig.q()> q(ptx::dynamic_shared() + kMap.q);
  const Operand<kConfig.k()> k(ptx::dynamic_shared() + kMap.k);
  const Operand<kConfig.v()> v(ptx::dynamic_shared() + kMap.v);
  const Operand<kConfig.dout()> dout(ptx::dynamic_shared() + kMap.dout);
  const u32 bias = ptx::dynamic_shared() + kMap.bias;
  load_bias_tile<kBias, kThreads>(bias, params.bias.layout, work_tile.batch(), work_tile.head(),
                                  {work_tile.row(), params.work.bias.rows},
                                  {work_tile.column(), params.work.bias.columns});

  float sums[kKeys / 2] = {};
  work_tile.for_each_iteration<kScores>(params.scores, [&](const BiasIteration& iteration) {
    const Sequence& sequence = iteration.sequence;
    const auto queries = Rows::queries(sequence, iteration.head, iteration.query);
    const auto keys =
        Rows::keys(sequence, static_cast<u32>(iteration.head) / params.group, iteration.key);
    const int row = ptx::warp() * kWarpRows;

    float scores[1][kKeys / 2] = {};
    float dp[1][kKeys / 2] = {};
#pragma unroll 1
    for (int column = 0; column < kConfig.chunks() * kConfig.chunk; column += kConfig.chunk) {
      __syncthreads();
      q.load<kThreads>(params.q, queries, column, column == 0);
      k.load<kThreads>(params.k, keys, column, column == 0);
      dout.load<kThreads>(params.dout, queries, column, column == 0);
      v.load<kThreads>(params.v, keys, column, column == 0);
      finish_loads();
      Gemm::nt<kConfig.columns(kConfig.head_dim), false>(scores, q, row, k);
      Gemm::nt<kConfig.columns(kConfig.value_dim), false>(dp, dout, row, v);
    }
    Gemm::apply_row_scales(scores[0], q, row, k);
    Gemm::apply_row_scales(dp[0], dout, row, v);

    const ScoreRules<kScores, kKeys, false> rules(
        params.scores, sequence, iteration.head, iteration.query + row, iteration.key,
        iteration.flags, load_dropout_key<kScores>(params.scores));
    const u32 memory = ptx::dynamic_shared() + kMap.slots + ptx::warp() * LookupSums::kWarpBytes;
    BiasAccumulator<kScores, kConfig.variable, kKeys / 2>(rules, scores[0], {kBias, bias, row, 0},
                                                          iteration, row, 0)
        .add<0>(QueryPair(params.sums, sequence, iteration.head, iteration.query + row), rules,
                scores[0], dp[0], params, memory, sums);
  });
  if constexpr (kBias.bytes() > 0) finish_loads();  // There may have been no iteration.
  work_tile.write<kScores.type>(sums, ptx::warp(), Unstaged{});
}

}  // namespace rapt::cuda::portable
