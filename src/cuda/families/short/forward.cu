// Attention forward on Hopper, for sequences whose keys all fit one tile.
//
// These are bound by memory, so nothing is overlapped within a block. It is one warpgroup that does
// a slab of 64 queries after another against the keys and values of one head, with a plain softmax
// over whole rows. Several blocks share a multiprocessor, and each reloads a tile as soon as it has
// read it for the last time. No product holds two sequences, so none can spoil another.

#include "cuda/families/short/feed.cuh"
#include "cuda/families/short/scorer.cuh"

namespace rapt::cuda::short_keys {
namespace {

constexpr auto kConfig = RAPT_CONFIG(ForwardConfig);
constexpr Tiling kTiling = kConfig;
constexpr Scalar kType = kConfig.scores.type;
constexpr int kKeys = kConfig.keys();
constexpr bool kTiledBias = kConfig.bias_tile().bytes() > 0;
constexpr u32 kStaging = kConfig.shared_map().staging;

RAPT_INLINE RowTargets moved_down(RowTargets targets, const RowResults& results, u32 rows) {
  targets.out += rows * results.out.row * bytes_of(kType);
  targets.residual += rows * results.residual.row;
  targets.stats += rows;
  targets.lse += rows * results.lse.row;
  targets.rows -= rows;
  return targets;
}

class Forward {
 public:
  explicit RAPT_INLINE Forward(const ForwardParams& params)
      : params_(params),
        feed_(params),
        scorer_(params.scores, feed_.item(0).first, warp_row(), 0) {}

  RAPT_INLINE void run() {
    feed_.for_each_work_tile([&](u32 number, const ForwardItem& item) {
      feed_.wait_for_keys(number);
      int row = ptx::uniform(item.first.tile) * kWarpgroupRows;
#pragma unroll 1
      for (int left = ptx::uniform(item.steps); left > 0; --left, ++step_, row += kWarpgroupRows) {
        attend(number, item, row, left == 1);
      }
    });
  }

 private:
  RAPT_INLINE void attend(u32 number, const ForwardItem& own, int row, bool last) {
    const WorkTile& item = own.first;
    row += warp_row();
    const bool busy = row < ptx::uniform(item.sequence.q_rows);
    float scores[kKeys / 2] = {};
    feed_.wait_for_queries(step_);
    ptx::wgmma_fence();
    gemm<kType, kConfig.head_dim>(scores, Operand<kConfig.q_tile(), Over::columns>(feed_.q(step_)),
                                  Operand<kConfig.k_tile(), Over::columns>(feed_.k(number)), false);
    ptx::wgmma_commit();
    const auto rules = scorer_.rules(item.sequence, item.head, row);
    ptx::wgmma_wait<0>();
    ptx::pin(scores);
    const BiasTile bias = feed_.bias(step_, 0, warp_row());
    if (kTiledBias && busy) scorer_.apply(rules, item.sequence, bias, scores);
    __syncthreads();
    feed_.replace_queries(step_);
    feed_.replace_bias();
    if (last) feed_.replace_keys(number);

    OnlineSoftmax<kType> softmax;
    PackedFragment<kKeys> probabilities{};
    if (busy) {
      if (!kTiledBias) scorer_.apply(rules, item.sequence, bias, scores);
      float nothing_yet[4] = {};
      softmax.exact_tile(scores, nothing_yet, params_.scores.scale_log2);
    }
    pack_fragment<kType>(scores, probabilities.pairs);
    rules.drop(probabilities.pairs);

    float out[kConfig.value_dim / 2] = {};
    ptx::pin(probabilities.pairs);
    feed_.wait_for_values(number);
    ptx::wgmma_fence();
    gemm<kType, kKeys>(out, probabilities, Operand<kConfig.v_tile(), Over::rows>(feed_.v(number)),
                       false);
    ptx::wgmma_commit();
    const RowResults& results = afresh(params_.results, row);
    const RowWriter<kType> writer(results, moved_down(own.targets, results, row), kConfig.value_dim,
                                  softmax);
    ptx::wgmma_wait<0>();
    ptx::pin(out);
    if (last) {
      __syncthreads();
      feed_.replace_values(number);
    }
    writer.write(out, ptx::dynamic_shared() + kStaging + warp_ * kStoreStaging.bytes());
  }

  [[nodiscard]] RAPT_INLINE int warp_row() const { return warp_ * kWarpRows; }

  const ForwardParams& params_;
  int warp_ = ptx::warp();
  Feed<kConfig, ForwardParams, ForwardItem> feed_;
  Scorer<kTiling> scorer_;
  u32 step_ = 0;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), kConfig.blocks_per_sm)
    rapt_short_forward(const __grid_constant__ ForwardParams params) {
  Forward(params).run();
}

}  // namespace rapt::cuda::short_keys
