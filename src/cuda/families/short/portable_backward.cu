// Attention backward on any GPU from compute capability 8.0 on, for sequences whose keys all fit
// one tile. It has the three steps of backward.cu, and divides the scores among warps in the same
// way. The two scratch tiles have a row for each query.
//
// In step 3 all warps divide dQ. Then the first half of them divide dV, and the second half dK, so
// that each has one tile to read for, as large and as square as it can be.
//
// A tensor with two stages loads during the whole iteration before the one that needs it. A tensor
// with one loads as soon as the CTA has read it for the last time.

#include "cuda/families/portable/gemm.cuh"
#include "cuda/families/short/portable_loader.cuh"
#include "cuda/families/short/softmax_backward.cuh"
#include "cuda/kernels/tiles/store.cuh"

namespace rapt::cuda::short_keys {
namespace {

static_assert(kConfig.bias_sums != BiasSums::in_l2);

class Backward {
 public:
  explicit RAPT_INLINE Backward(const BackwardParams& params)
      : params_(params),
        loader_(params),
        scorer_(params.scores, loader_.work_at(0).first, warp_.row(), warp_.key()) {}

  RAPT_INLINE void run() {
    loader_.load_next<kQ, kK, kDout, kV, kBias>(Position::before(0));
    loader_.for_each_work_tile([&](u32 number, const Work& work) {
      KeySums sums = {};
      loader_.for_each_iteration(
          number, work, [&](const Position& at) { run_iteration(at, work.first.sequence, sums); });
      store_dk_or_dv(work, sums);
    });
    if constexpr (kConfig.bias_sums == BiasSums::in_registers) store_dbias(params_, warp_, dbias_);
  }

 private:
  using Gemm = portable::WarpGemm<kType, 1>;
  using ScoreTile = portable::Operand<portable::OperandShape{kConfig.scratch_tile()}>;
  static constexpr int kHalfOfWarps = 2 * kConfig.warpgroups;
  static constexpr WarpShare kShare = kConfig.key_gradient_share();
  using KeySums = float[kShare.keys / kWarpRows][kShare.columns / 2];

  RAPT_INLINE void run_iteration(const Position& at, const Sequence& sequence, KeySums& sums) {
    portable::finish_loads();
    if constexpr (kConfig.q_stages == 2) loader_.load_next<kQ, kDout>(at);
    if constexpr (kConfig.k_stages == 2) loader_.load_next<kK>(at);
    if constexpr (kConfig.v_stages == 2) loader_.load_next<kV>(at);
    if (has_given_rows(params_)) read_given_rows(reread(params_, at.left), sequence, at.tile);
    const int queries = ptx::uniform(sequence.q_rows) - at.tile.row;
    const int keys = kConfig.varlen ? ptx::uniform(sequence.k_rows) : kConfig.keys();
    const bool has_queries = warp_.row() < queries;
    compute_p_and_ds(at, sequence, has_queries, keys - warp_.key());

    __syncthreads();
    if constexpr (kConfig.v_stages == 1) loader_.load_next<kV>(at);
    if constexpr (kConfig.bias_tile().bytes() > 0) loader_.load_next<kBias>(at);
    if (has_queries) store_dq(at, sequence, keys);
    if (kConfig.k_stages == 1 && at.last()) {
      __syncthreads();
      loader_.load_next<kK>(at);
    }
    if (own_key() < keys) {
      const portable::Operand<portable::OperandShape{kConfig.q_tile()}> rows(
          has_dk() ? loader_.tile<kQ>(at) : loader_.tile<kDout>(at));
      Gemm::tn_up_to<kWarpgroupRows>(queries, sums, score_tile(has_dk()), own_key(), rows,
                                     own_column());
    }
    if constexpr (kConfig.q_stages == 1) {
      __syncthreads();
      loader_.load_next<kQ, kDout>(at);
    }
  }

  /// Steps 1 and 2. `keys` are those that the sequence may have from the warp's first on. Nothing
  /// reads the rows of a warp without queries.
  RAPT_INLINE void compute_p_and_ds(const Position& at, const Sequence& sequence, bool has_queries,
                                    int keys) {
    const auto rules = scorer_.rules(sequence, at.tile.head, at.tile.row + warp_.row());
    RowSoftmax softmax(params_, warp_, keys);
    Scores p = {};
    Scores dp = {};
    if (has_queries) {
      multiply<kConfig.head_dim>(p, loader_.operand<kQ>(at), loader_.operand<kK>(at), keys);
      scorer_.apply(rules, sequence, loader_.bias(warp_.group(), warp_.row()), p);
      softmax.exponentiate(p);
      multiply<kConfig.value_dim>(dp, loader_.operand<kDout>(at), loader_.operand<kV>(at), keys);
      rules.subtract_delta(dp, [](int) { return 0.0F; });  // Only dropout: delta is not known yet.
      softmax.sum_dp(p, dp);
    }
    if (kConfig.warpgroups > 1 || has_given_rows(params_)) __syncthreads();
    if (!has_queries) return;

    softmax.normalise(p, dp, [&](int first) {
      u32 pairs[kChunk / 2];
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i) {
        pairs[i] = ptx::pack<kType>(dp[first + 2 * i], dp[first + 2 * i + 1]);
      }
      score_tile(true).write(pairs, 0, warp_.row(), warp_.key() + 2 * first);
    });
    u32 kept[decltype(rules)::kCount / 2];
    pack_fragment<kType>(p, kept);
    rules.drop(kept);
    score_tile(false).write(reinterpret_cast<u32(&)[kCount / 2]>(kept), 0, warp_.row(),
                            warp_.key());
    if constexpr (kConfig.bias_sums == BiasSums::in_registers) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) dbias_[i] += dp[i];
    }
  }

  /// The warp's rows of Q K^T or dO V^T. Nothing uses the columns past `kKeys`.
  template <int kDim, class ByQuery, class ByKey>
  RAPT_INLINE void multiply(Scores& scores, const ByQuery& a, const ByKey& b, int keys) const {
    for_each_chunk(keys, [&](int first) {
      Gemm::nt<round_up(kDim, 16), false>(
          reinterpret_cast<float(&)[1][round_up(kChunk, 8)]>(scores[first]), a, warp_.row(),
          b.from_row(warp_.key() + 2 * first));
    });
  }

  RAPT_INLINE void store_dq(const Position& at, const Sequence& sequence, int keys) const {
    constexpr int kColumns = kConfig.width() / kConfig.warpgroups;
    const Range columns = tile_range(warp_.group(), kColumns);
    float dq[1][kColumns / 2] = {};
    Gemm::nn_up_to<kConfig.keys()>(keys, dq, score_tile(true), warp_.row(), loader_.operand<kK>(at),
                                   columns.begin);
    const RowSpan rows =
        RowSpan::of(params_.dq, 2, sequence.batch, at.tile.head, sequence.q_start, sequence.q_rows,
                    at.tile.row + warp_.row(), columns.intersect({0, kConfig.head_dim}));
    store_fragment<kType>(rows, ByShuffles{}, dq[0], params_.scores.rule.scale);
  }

  RAPT_INLINE void store_dk_or_dv(const Work& work, const KeySums& sums) const {
    constexpr Scalar kStored = kConfig.split ? Scalar::float32 : kType;
    const Sequence& sequence = work.first.sequence;
    const u32 head = work.first.head;
    const int kv_head = params_.group == 1 ? head : head / params_.group;
    const int dim = has_dk() ? kConfig.head_dim : kConfig.value_dim;
    const Range columns{own_column(), min(own_column() + kShare.columns, dim)};
    RowSpan rows{};
    if constexpr (kConfig.split) {
      const KeyPartials& to = has_dk() ? params_.dk_partials : params_.dv_partials;
      float* const first = to.row(work.split, sequence, kv_head, own_key()) + columns.begin;
      rows = {reinterpret_cast<char*>(first), 4 * dim, sequence.k_rows - own_key(),
              4 * columns.size()};
    } else {
      rows = RowSpan::of(has_dk() ? params_.dk.layout : params_.dv.layout, 2, sequence.batch,
                         kv_head, sequence.k_start, sequence.k_rows, own_key(), columns);
    }
    const float keep_scale = kConfig.scores.dropout ? params_.scores.dropout.keep_scale : 1;
#pragma unroll
    for (const auto& fragment : sums) {
      if (kConfig.varlen && ptx::any(rows.rows <= 0)) return;
      store_fragment<kStored>(rows, ByShuffles{}, fragment,
                              has_dk() ? params_.scores.rule.scale : keep_scale);
      rows.data += kWarpRows * rows.pitch;
      rows.rows -= kWarpRows;
    }
  }

  // The warp's share of dK or dV.
  [[nodiscard]] RAPT_INLINE bool has_dk() const { return warp_.index >= kHalfOfWarps; }
  [[nodiscard]] RAPT_INLINE int own_key() const {
    return warp_.index % (kConfig.keys() / kShare.keys) * kShare.keys;
  }
  [[nodiscard]] RAPT_INLINE int own_column() const {
    return warp_.index % kHalfOfWarps / (kConfig.keys() / kShare.keys) * kShare.columns;
  }

  /// P or dS.
  static RAPT_INLINE ScoreTile score_tile(bool is_ds) {
    return ScoreTile(ptx::dynamic_shared() + kShared.scratch +
                     (is_ds ? ScoreTile::kTile.bytes() : 0));
  }

  const BackwardParams& params_;
  WarpTile warp_;
  PortableLoader<kConfig, BackwardParams> loader_;
  Scorer<kTiling> scorer_;
  float dbias_[kCount] = {};
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), kConfig.blocks_per_sm)
    rapt_portable_short_backward(const __grid_constant__ BackwardParams params) {
  Backward(params).run();
}

}  // namespace rapt::cuda::short_keys
