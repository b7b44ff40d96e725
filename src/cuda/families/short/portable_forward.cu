// Attention forward on any GPU from compute capability 8.0 on, for sequences whose keys all fit one
// tile. It divides the work as forward.cu does, and each of a CTA's four warps owns 16 queries.
//
// Q, K, V and a tiled bias have one stage each. The next Q, bias and K load during the softmax and
// P V, and a work tile's V during its first Q K^T and softmax. The SM's other CTAs hide the rest.

#include "cuda/families/portable/gemm.cuh"
#include "cuda/families/short/portable_loader.cuh"
#include "cuda/families/short/scorer.cuh"
#include "cuda/kernels/tiles/write_rows.cuh"

namespace rapt::cuda::short_keys {
namespace {

constexpr auto kConfig = RAPT_CONFIG(ForwardConfig);
constexpr Tiling kTiling = kConfig;
constexpr Scalar kType = kConfig.scores.type;
constexpr int kKeys = kConfig.keys();
constexpr bool kTiledBias = kConfig.bias_tile().bytes() > 0;
using Gemm = portable::WarpGemm<kType, 1>;

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), kConfig.blocks_per_sm)
    rapt_portable_short_forward(const __grid_constant__ ForwardParams params) {
  const int warp_row = ptx::warp() * kWarpRows;
  PortableLoader<kConfig, ForwardParams> loader(params);
  loader.load_next<kQ, kBias, kK>(Position::before(0));
  const Scorer<kTiling> scorer(params.scores, loader.work_at(0).first, warp_row, 0);

  loader.for_each_work_tile([&](u32 number, const Work& work) {
    const Sequence& sequence = work.first.sequence;
    bool first = true;
    loader.for_each_iteration(number, work, [&](const Position& at) {
      const int row = at.tile.row + warp_row;
      const bool has_queries = row < ptx::uniform(sequence.q_rows);
      portable::finish_loads();
      if (first) loader.load_next<kV>(Position::before(number));
      ptx::cp_async_commit();

      const auto rules = scorer.rules(sequence, at.tile.head, row);
      float scores[1][kKeys / 2] = {};
      if (has_queries) {
        Gemm::nt<round_up(kConfig.head_dim, 16), false>(scores, loader.operand<kQ>(at), warp_row,
                                                        loader.operand<kK>(at));
        if (kTiledBias) scorer.apply(rules, sequence, loader.bias(0, warp_row), scores[0]);
      }
      __syncthreads();
      loader.load_next<kQ, kBias, kK>(at);
      ptx::cp_async_commit();

      OnlineSoftmax<kType> softmax;
      Gemm::Registers<kKeys> probabilities[1] = {};
      if (has_queries) {
        if (!kTiledBias) scorer.apply(rules, sequence, {}, scores[0]);
        MaxScores<kConfig.scores> max_scores;
        max_scores.add(scores[0]);
        max_scores.write(params.max_scores, params.scores, sequence, at.tile.head, row);
        softmax.only_tile(scores[0], params.scores.scale_log2);
        probabilities[0].set(scores[0], nullptr);
        rules.drop(probabilities[0].terms[0].pairs);
      }
      if (first) {
        ptx::cp_async_wait<1>();
        __syncthreads();
      }
      first = false;
      if (!has_queries) return;

      float out[1][round_up(kConfig.value_dim, 16) / 2] = {};
      Gemm::nn(out, probabilities, loader.operand<kV>(at));
      RowWriter<kType>(params.results, params.scores, work.first, row, {0, kConfig.value_dim},
                       softmax)
          .write(out[0], ByShuffles{});
    });
  });
}

}  // namespace rapt::cuda::short_keys
