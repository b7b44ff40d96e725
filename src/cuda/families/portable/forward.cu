// Attention forward on any GPU from compute capability 8.0 on. It is FlashAttention-2's algorithm,
// with the speculative softmax of tiles/softmax.cuh, and the simplest kernel to read first.
//
// A CTA does one tile of queries of one head. Its warps all have the same role: each owns 16 or 32
// queries and loops over the tiles of keys. With 32, every fragment of K or V that a warp reads
// from shared memory feeds twice as many MMAs, which is what brings mma.sync near its limit.
//
// Shared memory holds Q and one tile each of K, V and any tiled bias. V and the bias load during
// Q K^T and the next K during the softmax and P V, with a CTA barrier before each. A head too wide
// for that is streamed in chunks, Q included, and then only the SM's other CTAs hide the loads.

#include "cuda/families/portable/gemm.cuh"
#include "cuda/families/portable/work_tile.cuh"
#include "cuda/kernels/mma_sync/bias_tile.cuh"
#include "cuda/kernels/mma_sync/cache_rows.cuh"
#include "cuda/kernels/tiles/scores.cuh"
#include "cuda/kernels/tiles/tile_iterator.cuh"
#include "cuda/kernels/tiles/write_rows.cuh"

namespace rapt::cuda::portable {

template <Scalar kType, int kTerms>
struct ForwardSoftmax : OnlineSoftmax<kType> {};

/// For the wide-range float32 scheme. Once a row of O gets a huge addend, it is accumulated at a
/// smaller scale, so that it cannot overflow before the division by the row sum.
template <>
struct ForwardSoftmax<Scalar::float32, 3> : OnlineSoftmax<Scalar::float32> {
  /// Call this before adding a GEMM result times `row_scale` to `out`. It adjusts both.
  template <int kCount>
  RAPT_INLINE void avoid_overflow(float (&row_scale)[2], float (&out)[kCount]) {
    float change[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool huge = row_scale[half] >= RowScale::for_gemm(kHugeValue);
      change[half] = huge && scale_[half] == 1 ? kHugeValue * 0x1p-128F : 1;
      scale_[half] *= change[half];
      row_scale[half] *= scale_[half];
    }
    if (!ptx::any(change[0] != 1 || change[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] *= change[half_of(i)];
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): `RowWriter` is a template.
  [[nodiscard]] RAPT_INLINE RowTotals totals_by_parity(int half, float scale_log2) const {
    RowTotals totals = OnlineSoftmax::totals_by_parity(half, scale_log2);
    totals.divisor *= half == 0 ? scale_[0] : scale_[1];
    return totals;
  }

 private:
  float scale_[2] = {1, 1};
};

template <ForwardConfig kConfig>
class Forward {
 public:
  RAPT_INLINE Forward(const ForwardParams& params, const WorkTile& work_tile)
      : params_(params),
        work_tile_(work_tile),
        kv_head_(static_cast<u32>(work_tile.head) / params.group) {}

  RAPT_INLINE void run() {
    TileIterator<KeyTiles<kScores, kConfig.queries(), kKeys>> tiles(params_.scores, work_tile_);
    Iteration iteration = tiles.next();
    if (kConfig.resident() && iteration.flags != 0) {
      load_queries(0);
      if constexpr (kConfig.lean) keep_kv_addresses();
      load_keys(iteration, 0);
      widen<kConfig.fp8_q>(q_);
    }
#pragma unroll 1
    while (iteration.flags != 0) {
      float scores[kFragments][kKeys / 2] = {};
      const bool visible = any_visible(iteration);
      gemm_qk(scores, iteration, visible);
      const Iteration next = tiles.next();
      if constexpr (kConfig.resident()) {
        widen<kConfig.fp8_kv>(v_);
        finish_loads();
        if (next.flags != 0) load_keys(next, 0);
      }
      if (visible) {
        Probabilities probabilities[kFragments];
#pragma unroll
        for (int i = 0; i < kFragments; ++i)
          softmax_tile(i, iteration, scores[i], probabilities[i]);
        Gemm::nn(out_, probabilities, v_);
      }
      iteration = next;
    }

    const Range columns =
        tile_range(params_.column_block, kConfig.chunk).intersect({0, kConfig.value_dim});
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      max_scores_[i].write(params_.max_scores, params_.scores, work_tile_.sequence, work_tile_.head,
                           first_row(i));
      if constexpr (kConfig.fp8_kv) scale_by(out_[i], descale(2));
      const auto targets =
          RowTargets::of<kScores.type>(params_.results, params_.scores, work_tile_.sequence,
                                       work_tile_.head, first_row(i), columns.begin);
      RowWriter<kScores.type>(params_.results, targets, columns.size(), softmax_[i],
                              columns.begin == 0)
          .write(out_[i], staging<kConfig.lean>());
    }
  }

 private:
  static constexpr auto kMap = kConfig.shared_map();
  static constexpr ScoreOptions kScores = kConfig.scores;
  static constexpr int kThreads = kConfig.threads();
  static constexpr int kFragments = kConfig.fragments();
  static constexpr int kKeys = kConfig.keys();
  static constexpr TileShape kBias = kConfig.bias();
  using Gemm = WarpGemm<kScores.type, kConfig.terms>;
  using Probabilities = typename Gemm::template Registers<kKeys>;

  /// On the diagonal, and past the last query, some warps have nothing to do.
  [[nodiscard]] RAPT_INLINE bool any_visible(const Iteration& iteration) const {
    const Range rows{first_row(0), first_row(kFragments)};
    return ptx::any(!work_tile_.sequence.keys_of_any(rows)
                         .intersect(tile_range(iteration.tile, kKeys))
                         .empty());
  }

  /// S = Q K^T. It also starts loading the iteration's V and bias.
  RAPT_INLINE void gemm_qk(float (&scores)[kFragments][kKeys / 2], const Iteration& iteration,
                           bool visible) const {
#pragma unroll 1
    for (int column = 0; column < kConfig.head_dim; column += kConfig.chunk) {
      if constexpr (kConfig.resident()) {
        widen<kConfig.fp8_kv>(k_);
        finish_loads();
        load_values(iteration);
      } else {
        __syncthreads();
        load_queries(column);
        load_keys(iteration, column);
        if (column == 0) load_values(iteration);
        widen<kConfig.fp8_q>(q_);
        widen<kConfig.fp8_kv>(k_);
        if (column == 0) widen<kConfig.fp8_kv>(v_);
        finish_loads();
      }
      // Without this branch, the scores' initial zeros take no instructions.
      if (!kConfig.lean && !visible) continue;
      Gemm::template nt<kConfig.columns(kConfig.head_dim), false>(scores, q_, row(0), k_);
    }
#pragma unroll
    for (int i = 0; i < kFragments; ++i) Gemm::apply_row_scales(scores[i], q_, row(i), k_);
  }

  RAPT_INLINE void softmax_tile(int fragment, const Iteration& iteration,
                                float (&scores)[kKeys / 2], Probabilities& probabilities) {
    const ScoreRules<kScores, kKeys, false> rules(
        params_.scores, work_tile_.sequence, work_tile_.head, first_row(fragment),
        iteration.tile * kKeys, iteration.flags, dropout_key_);
    if constexpr (kConfig.fp8_kv) scale_by(scores, descale(0) * descale(1));
    rules.apply(scores, {kBias, ptx::dynamic_shared() + kMap.bias, row(fragment), 0});
    max_scores_[fragment].add(scores);
    const float scale_log2 = params_.scores.scale_log2;
    if constexpr (kConfig.terms == 1) {
      auto& pairs = probabilities.terms[0].pairs;
      softmax_[fragment].next_tile(scores, pairs, out_[fragment], scale_log2);
      rules.drop(pairs);
    } else {
      softmax_[fragment].exact_tile(scores, out_[fragment], scale_log2);
      rules.drop(scores);
      probabilities.set(scores, v_.row_scales());
      if constexpr (kConfig.terms == 3) {
        softmax_[fragment].avoid_overflow(probabilities.scale, out_[fragment]);
      }
    }
  }

  RAPT_INLINE void load_queries(int column) const {
    const auto rows =
        Rows::queries(work_tile_.sequence, work_tile_.head, work_tile_.tile * kConfig.queries());
    load_cached<kThreads, false, kConfig.fp8_q>(q_, params_.q, params_.pages, rows, column,
                                                column == 0);
  }
  RAPT_INLINE void load_keys(const Iteration& iteration, int column) const {
    load_kv<0>(k_, params_.k, iteration, column, column == 0);
  }
  RAPT_INLINE void load_values(const Iteration& iteration) const {
    const int column = kConfig.resident() ? 0 : params_.column_block * kConfig.chunk;
    load_kv<1>(v_, params_.v, iteration, column, true);
    const Sequence& sequence = work_tile_.sequence;
    load_bias_tile<kBias, kThreads>(ptx::dynamic_shared() + kMap.bias, params_.bias.layout,
                                    sequence.batch, work_tile_.head,
                                    {work_tile_.tile * kConfig.queries(), sequence.q_rows},
                                    {iteration.tile * kKeys, sequence.k_rows});
  }

  template <int kWhich, OperandShape kShape>
  RAPT_INLINE void load_kv(const Operand<kShape>& to, const Source& source,
                           const Iteration& iteration, int column, bool with_row_scales) const {
    if constexpr (kConfig.lean) {
      const int first = iteration.tile * kKeys;
      const Source head{.layout = {.data = kv_address(kWhich), .row = source.layout.row}};
      to.template load<kThreads>(head, {{}, 0, first, work_tile_.sequence.k_rows - first}, 0,
                                 false);
    } else {
      load_cached<kThreads, kConfig.paged, kConfig.fp8_kv>(
          to, source, params_.pages, key_rows(iteration), column, with_row_scales);
    }
  }

  /// The first row of the work tile's K (0) or V (1).
  static RAPT_INLINE void*& kv_address(int which) {
    return ptx::shared_object<void*>(ptx::dynamic_shared() + kMap.kv_addresses + 8 * which);
  }
  RAPT_INLINE void keep_kv_addresses() const {
    if (threadIdx.x < 2) {
      const Strided& tensor = threadIdx.x == 0 ? params_.k.layout : params_.v.layout;
      const Sequence& sequence = work_tile_.sequence;
      kv_address(threadIdx.x) =
          tensor.at<u16>(tensor.offset(sequence.batch, kv_head_, sequence.k_start));
    }
    __syncthreads();
  }

  /// If the operand is in fp8, waits for this thread's loads and converts them to 16 bits.
  template <bool kFp8, OperandShape kShape>
  static RAPT_INLINE void widen(const Operand<kShape>& operand) {
    if constexpr (kFp8) {
      ptx::cp_async_commit();
      ptx::cp_async_wait<0>();
      operand.template widen<kScores.type>(RowLoader<kShape.tile, kThreads>{ptx::thread_here()});
    }
  }

  /// The fp8 scale of q, k or v.
  [[nodiscard]] RAPT_INLINE float descale(int which) const {
    return descale_at(params_.descale[which], work_tile_.sequence.batch, kv_head_);
  }

  template <int kCount>
  static RAPT_INLINE void scale_by(float (&values)[kCount], float factor) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= factor;
  }

  [[nodiscard]] RAPT_INLINE Rows key_rows(const Iteration& iteration) const {
    return Rows::keys(work_tile_.sequence, kv_head_, iteration.tile * kKeys);
  }
  [[nodiscard]] RAPT_INLINE int row(int fragment) const {
    return (warp_ * kFragments + fragment) * kWarpRows;
  }
  [[nodiscard]] RAPT_INLINE int first_row(int fragment) const {
    return work_tile_.tile * kConfig.queries() + row(fragment);
  }

  const ForwardParams& params_;
  const WorkTile& work_tile_;
  int kv_head_;
  int warp_ = ptx::warp();
  u64 dropout_key_ = load_dropout_key<kScores>(params_.scores);
  Operand<kConfig.q()> q_{ptx::dynamic_shared() + kMap.q};
  Operand<kConfig.k()> k_{ptx::dynamic_shared() + kMap.k};
  Operand<kConfig.v()> v_{ptx::dynamic_shared() + kMap.v};
  ForwardSoftmax<kScores.type, kConfig.terms> softmax_[kFragments];
  MaxScores<kScores> max_scores_[kFragments];
  float out_[kFragments][kConfig.columns(kConfig.value_dim) / 2] = {};
};

constexpr auto kForward = RAPT_CONFIG(ForwardConfig);

extern "C" __global__ void __launch_bounds__(kForward.threads(), 1)
    rapt_portable_forward(const __grid_constant__ ForwardParams params) {
  constexpr u32 kOffset = kForward.shared_map().work_tile;
  if constexpr (kForward.persistent) {
    take_work_tiles<kOffset>(
        params, [&](const WorkTile& work_tile) { Forward<kForward>(params, work_tile).run(); });
  } else if (const WorkTile* work_tile = fetch_work_tile<kOffset>(params)) {
    Forward<kForward>(params, *work_tile).run();
  }
}

}  // namespace rapt::cuda::portable
