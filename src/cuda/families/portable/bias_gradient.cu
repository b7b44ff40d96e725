// The gradient of one bias on any GPU from compute capability 8.0 on. tiles/bias_walk.cuh says how
// the work is divided. Each warp owns 16 rows. Blocks are small, and hide each other's loads.

#include "cuda/families/portable/products.cuh"
#include "cuda/kernels/tiles/bias_walk.cuh"

namespace rapt::cuda::portable {
namespace {

constexpr auto kConfig = RAPT_CONFIG(BiasGradientConfig);
constexpr auto kMap = kConfig.shared_map();
constexpr ScoreOptions kScores = kConfig.scores;
constexpr int kThreads = kConfig.threads();
constexpr int kKeys = kConfig.keys();
using Math = Products<kScores.type, kConfig.planes>;

RAPT_INLINE void add_step(const BiasGradientParams& params, const BiasStep& step,
                          float (&sums)[kKeys / 2]) {
  const Operand<kConfig.q()> q(ptx::dynamic_shared() + kMap.q);
  const Operand<kConfig.k()> k(ptx::dynamic_shared() + kMap.k);
  const Operand<kConfig.v()> v(ptx::dynamic_shared() + kMap.v);
  const Operand<kConfig.dout()> dout(ptx::dynamic_shared() + kMap.dout);
  const Sequence& sequence = step.sequence;
  const auto queries = Rows::queries(sequence, step.head, step.query);
  const auto keys = Rows::keys(sequence, static_cast<u32>(step.head) / params.group, step.key);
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
    Math::rows_by_rows<kConfig.columns(kConfig.head_dim), false>(scores, q, row, k);
    Math::rows_by_rows<kConfig.columns(kConfig.value_dim), false>(dp, dout, row, v);
  }
  Math::apply_row_scales(scores[0], q, row, k);
  Math::apply_row_scales(dp[0], dout, row, v);

  const ScoreRules<kScores, kKeys, false> rules(params.scores, sequence, step.head,
                                                step.query + row, step.key, step.flags,
                                                load_dropout_key<kScores>(params.scores));
  BiasTerms<kConfig.variable, kKeys / 2>(rules, scores[0], {})
      .add<0>(QueryPair(params.sums, sequence, step.head, step.query + row), rules, scores[0],
              dp[0], params.scores.scale_log2, sums);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    rapt_portable_bias_gradient(const __grid_constant__ BiasGradientParams params) {
  ptx::follow_previous_kernel();
  if (!params.guard.passes()) return;
  const BiasItem<kConfig.queries(), kKeys, kConfig.variable> item(params.work, blockIdx.x);
  float sums[kKeys / 2] = {};
  item.for_each_step<kScores.mask>(params.scores.mask_cells,
                                   [&](const BiasStep& step) { add_step(params, step, sums); });
  item.write<kScores.type>(sums, ptx::warp(), Unstaged{});
}

}  // namespace rapt::cuda::portable
