// Attention's weights on any GPU from compute capability 8.0 on.
//
// The kernel is launched twice. First a CTA takes a tile of queries of one head through all its
// keys, and leaves each row's `RowStats`. Then a CTA takes one tile of the weights through the
// heads that it is the mean of, sums their probabilities in registers, and writes the tile once.
// Forward's LSE would spare the first launch, but other kernels round their scores differently,
// and where scores are large the rows would no longer sum to 1.
//
// Each warp owns 16 queries. Shared memory holds one chunk each of Q and K, with no pipelining:
// CTAs are small, so that those of an SM hide each other's loads.

#include "cuda/families/portable/gemm.cuh"
#include "cuda/families/portable/weights_config.hpp"
#include "cuda/kernels/tiles/score_gradient.cuh"
#include "cuda/kernels/tiles/write_rows.cuh"

namespace rapt::cuda::portable {

constexpr auto kConfig = RAPT_CONFIG(WeightsConfig);
constexpr ScoreOptions kScores = kConfig.scores;
constexpr int kThreads = kConfig.threads();
constexpr int kKeys = kConfig.keys();
constexpr int kCount = kKeys / 2;
using Gemm = WarpGemm<kScores.type, kConfig.terms>;
using Rules = ScoreRules<kScores, kKeys, false>;

class Weights {
 public:
  RAPT_INLINE Weights(const WeightsParams& params, u32 index)
      : params_(params), sequence_(params.shape) {
    column_tile_ = divmod(index, params.column_tiles);
    rows_ = tile_range(divmod(index, params.row_tiles), kConfig.queries());
    matrix_ = divmod(index, params.head_groups);
    sequence_.index = index;
    sequence_.batch.inner = divmod(index, params.extents.inner);
    sequence_.batch.outer = index;
    if (params.sequences != nullptr) sequence_ = params.sequences[sequence_.index];
  }

  RAPT_INLINE void run() {
    const Range tiles =
        params_.measures ? sequence_.keys_of_any(rows_).tiles(kKeys) : tile_range(column_tile_, 1);
    const Range heads = tile_range(matrix_, params_.heads_each);
    bool is_bad = sequence_.index == Sequence::kBad;
#pragma unroll 1
    for (int head = heads.begin; head < heads.end; ++head) {
      if constexpr (kScores.mask == kSparseMask) {
        is_bad |= has_mask_fault(params_.scores, sequence_.batch, head);
      }
      add_head(head, tiles);
    }
    if (!params_.measures) return write(is_bad);
    // With no columns of output, all that it writes is the statistics.
    const RowWriter<kScores.type> writer(params_.results, params_.scores, {sequence_, matrix_, 0},
                                         first_row(), {0, 0}, softmax_);
  }

 private:
  [[nodiscard]] RAPT_INLINE int first_row() const { return rows_.begin + warp_row_; }

  RAPT_INLINE void add_head(int head, Range tiles) {
    bool has_queries = false;
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      const Range keys = tile_range(tile, kKeys);
      const u32 flags = tile_source<kScores>(params_.scores).classify(sequence_, head, rows_, keys);
      if (!ptx::any(flags != 0)) continue;
      RowStats stats[2] = {};
      if (!params_.measures) load_stats(head, stats);
      float scores[1][kCount] = {};
      gemm_qk(scores, head, keys.begin, has_queries);
      has_queries = kConfig.resident();

      const Rules rules(params_.scores, sequence_, head, first_row(), keys.begin, flags,
                        dropout_key_);
      rules.apply(scores[0]);
      if (params_.measures) {
        float no_output[4] = {};
        softmax_.exact_tile(scores[0], no_output, params_.scores.scale_log2);
      } else {
        to_probabilities(scores[0], stats, params_.scores.scale_log2);
        rules.drop(scores[0]);
#pragma unroll
        for (int i = 0; i < kCount; ++i) sums_[i] += scores[0][i];
      }
    }
  }

  /// Rows past the last query take its statistics, and `write` discards what they give.
  RAPT_INLINE void load_stats(int head, RowStats (&stats)[2]) const {
    const Strided& all = params_.results.stats;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(first_row() + lane_row() + 8 * half, sequence_.q_rows - 1);
      stats[half] = *all.at<RowStats>(all.offset(sequence_.batch, head, sequence_.q_start + row));
    }
  }

  RAPT_INLINE void gemm_qk(float (&scores)[1][kCount], int head, int key, bool has_queries) const {
    const auto queries = Rows::queries(sequence_, head, rows_.begin);
    const auto keys = Rows::keys(sequence_, static_cast<u32>(head) / params_.group, key);
#pragma unroll 1
    for (int column = 0; column < kConfig.head_dim; column += kConfig.chunk) {
      __syncthreads();
      if (!has_queries) q_.load<kThreads>(params_.q, queries, column, column == 0);
      k_.load<kThreads>(params_.k, keys, column, column == 0);
      finish_loads();
      Gemm::nt<kConfig.columns(kConfig.head_dim), false>(scores, q_, warp_row_, k_);
    }
    Gemm::apply_row_scales(scores[0], q_, warp_row_, k_);
  }

  /// The tile passes through shared memory, so that a warp writes consecutive elements, however
  /// the rows are aligned.
  RAPT_INLINE void write(bool is_bad) const {
    constexpr int kPitch = kConfig.result_pitch();
    float* const tile = &ptx::shared_object<float>(ptx::dynamic_shared() + 4 * warp_row_ * kPitch);
    const float factor = params_.scores.dropout.keep_scale / params_.heads_each;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      tile[(lane_row() + 8 * half_of(i)) * kPitch + lane_column() + column_of(i)] =
          sums_[i] * factor;
    }
    __syncwarp();

    const Strided& weights = params_.weights;
    const int rows = min(params_.extents.rows - first_row(), kWarpRows);
#pragma unroll
    for (int left = 0; left < kKeys; left += ptx::kWarpThreads) {
      const int key = column_tile_ * kKeys + left + ptx::lane();
      if (key >= params_.extents.columns) break;
      const int used = key < sequence_.k_rows ? sequence_.q_rows - first_row() : 0;
      i64 element = weights.offset(sequence_.batch, matrix_, first_row(), key);
#pragma unroll 4
      for (int row = 0; row < rows; ++row, element += weights.row) {
        const float weight = row < used ? tile[row * kPitch + left + ptx::lane()] : 0;
        store_float(weights, element, is_bad ? kNan : weight);
      }
    }
  }

  const WeightsParams& params_;
  Sequence sequence_;
  Range rows_;
  int column_tile_;
  int matrix_;  ///< Counts the groups of `heads_each` heads.
  int warp_row_ = ptx::warp() * kWarpRows;
  u64 dropout_key_ = load_dropout_key<kScores>(params_.scores);
  Operand<kConfig.q()> q_{ptx::dynamic_shared()};
  Operand<kConfig.k()> k_{ptx::dynamic_shared() + kConfig.q().bytes()};
  OnlineSoftmax<kScores.type> softmax_;
  float sums_[kCount] = {};
};

/// Plain 16-bit scores of narrow heads leave the registers for four CTAs on an SM.
constexpr bool kIsLight = kConfig.terms == 1 && kConfig.head_dim <= 64 && !kScores.mask &&
                          !kScores.dropout && kScores.program.is_identity() &&
                          kScores.bias[0].access == BiasAccess::none;

extern "C" __global__ void __launch_bounds__(kThreads, kIsLight ? 4 : 1)
    rapt_portable_weights(const __grid_constant__ WeightsParams params) {
  ptx::follow_previous_kernel();
  Weights(params, blockIdx.x).run();
}

}  // namespace rapt::cuda::portable
