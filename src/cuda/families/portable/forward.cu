// Attention forward on any GPU from compute capability 8.0 on.
//
// A block does one tile of queries of one head, and all its warps do the same: each owns 16 or 32
// queries and goes through the tiles of keys. With 32, every block of K or V that a warp reads from
// shared memory feeds twice the products, which is what brings mma.sync near its limit.
//
// Shared memory holds Q and one tile each of K and V. V loads under Q K^T and the next K under the
// rest, with a barrier at each change. A head too wide for that is streamed in chunks, Q included,
// and then only the other blocks of the multiprocessor hide the loads.
//
// Only the loads know of pages and of fp8.

#include "cuda/families/portable/products.cuh"
#include "cuda/families/portable/take_item.cuh"
#include "cuda/kernels/mma_sync/cache_rows.cuh"
#include "cuda/kernels/tiles/scores.cuh"
#include "cuda/kernels/tiles/walk.cuh"
#include "cuda/kernels/tiles/write_rows.cuh"
#include "rules/floats.hpp"

namespace rapt::cuda::portable {

/// For float32 of any size. From its first huge term on, a row's output is summed at a lower scale.
class WideRangeSoftmax : public OnlineSoftmax<Scalar::float32> {
 public:
  /// Call this before `out` gains a product that is multiplied by `unit`.
  template <int kCount>
  RAPT_INLINE void make_room(float (&unit)[2], float (&out)[kCount]) {
    float change[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool huge = unit[half] >= RowScale::for_product(kHugeValue);
      change[half] = huge && scale_[half] == 1 ? kHugeValue * 0x1p-128F : 1;
      scale_[half] *= change[half];
      unit[half] *= scale_[half];
    }
    if (!ptx::any(change[0] != 1 || change[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] *= change[half_of(i)];
  }

  [[nodiscard]] RAPT_INLINE float divisor_by_parity(int half, float sum) const {
    return sum * (half == 0 ? scale_[0] : scale_[1]);
  }

 private:
  float scale_[2] = {1, 1};
};

template <Scalar kType, int kPlanes>
struct ForwardSoftmax : OnlineSoftmax<kType> {};
template <>
struct ForwardSoftmax<Scalar::float32, 3> : WideRangeSoftmax {};

template <ForwardConfig kConfig>
class Forward {
 public:
  RAPT_INLINE Forward(const ForwardParams& params, const WorkTile& work_tile)
      : params_(params),
        work_tile_(work_tile),
        kv_head_(static_cast<u32>(work_tile.head) / params.group) {}

  RAPT_INLINE void run() {
    TileIterator<KeyTiles<kScores.mask, kConfig.queries(), kKeys>> walk(params_.scores.mask_cells,
                                                                        work_tile_);
    Iteration step = walk.next();
    if (kConfig.resident() && step.flags != 0) {
      load_queries(0);
      load_keys(step, 0);
      widen<kConfig.fp8_q>(q_);
    }
#pragma unroll 1
    while (step.flags != 0) {
      float scores[kFragments][kKeys / 2] = {};
      const bool sees = sees_any(step);
      multiply_keys(scores, step, sees);
      const Iteration next = walk.next();
      if constexpr (kConfig.resident()) {
        widen<kConfig.fp8_kv>(v_);
        finish_loads();
        if (next.flags != 0) load_keys(next, 0);
      }
      if (sees) {
        Left probabilities[kFragments];
#pragma unroll
        for (int i = 0; i < kFragments; ++i) weigh(i, step, scores[i], probabilities[i]);
        Math::registers_by_columns(out_, probabilities, v_);
      }
      step = next;
    }

    const Range columns =
        tile_range(params_.column_block, kConfig.chunk).intersect({0, kConfig.value_dim});
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if constexpr (kConfig.fp8_kv) gemm(out_[i], descale(2));
      const auto targets =
          RowTargets::of<kScores.type>(params_.results, params_.scores, work_tile_.sequence,
                                       work_tile_.head, first_row(i), columns.begin);
      RowWriter<kScores.type>(params_.results, targets, columns.size(), softmax_[i],
                              columns.begin == 0)
          .write(out_[i], Unstaged{});
    }
  }

 private:
  static constexpr auto kMap = kConfig.shared_map();
  static constexpr ScoreOptions kScores = kConfig.scores;
  static constexpr int kThreads = kConfig.threads();
  static constexpr int kFragments = kConfig.fragments;
  static constexpr int kKeys = kConfig.keys();
  using Math = Products<kScores.type, kConfig.planes>;
  using Left = typename Math::template Left<kKeys>;

  /// On the diagonal, and past the last query, some warps have nothing to do.
  [[nodiscard]] RAPT_INLINE bool sees_any(const Iteration& step) const {
    const Range rows{first_row(0), first_row(kFragments)};
    return ptx::any(
        !work_tile_.sequence.keys_of_any(rows).intersect(tile_range(step.tile, kKeys)).empty());
  }

  /// Also starts loading the step's values.
  RAPT_INLINE void multiply_keys(float (&scores)[kFragments][kKeys / 2], const Iteration& step,
                                 bool sees) const {
#pragma unroll 1
    for (int column = 0; column < kConfig.head_dim; column += kConfig.chunk) {
      if constexpr (kConfig.resident()) {
        widen<kConfig.fp8_kv>(k_);
        finish_loads();
        load_values(step);
      } else {
        __syncthreads();
        load_queries(column);
        load_keys(step, column);
        if (column == 0) load_values(step);
        widen<kConfig.fp8_q>(q_);
        widen<kConfig.fp8_kv>(k_);
        if (column == 0) widen<kConfig.fp8_kv>(v_);
        finish_loads();
      }
      if (!sees) continue;
      Math::template rows_by_rows<kConfig.columns(kConfig.head_dim), false>(scores, q_, row(0), k_);
    }
#pragma unroll
    for (int i = 0; i < kFragments; ++i) Math::apply_row_scales(scores[i], q_, row(i), k_);
  }

  RAPT_INLINE void weigh(int fragment, const Iteration& step, float (&scores)[kKeys / 2],
                         Left& probabilities) {
    const ScoreRules<kScores, kKeys, false> rules(params_.scores, work_tile_.sequence,
                                                  work_tile_.head, first_row(fragment),
                                                  step.tile * kKeys, step.flags, dropout_key_);
    if constexpr (kConfig.fp8_kv) gemm(scores, descale(0) * descale(1));
    rules.apply(scores);
    const float scale_log2 = params_.scores.scale_log2;
    if constexpr (kConfig.planes == 1) {
      auto& pairs = probabilities.planes[0].pairs;
      softmax_[fragment].next_tile(scores, pairs, out_[fragment], scale_log2);
      rules.drop(pairs);
    } else {
      softmax_[fragment].exact_tile(scores, out_[fragment], scale_log2);
      rules.drop(scores);
      probabilities.set(scores, v_.units());
      if constexpr (kConfig.planes == 3) {
        softmax_[fragment].make_room(probabilities.unit, out_[fragment]);
      }
    }
  }

  RAPT_INLINE void load_queries(int column) const {
    const auto rows =
        Rows::queries(work_tile_.sequence, work_tile_.head, work_tile_.tile * kConfig.queries());
    load_cached<kThreads, false, kConfig.fp8_q>(q_, params_.q, params_.pages, rows, column,
                                                column == 0);
  }
  RAPT_INLINE void load_keys(const Iteration& step, int column) const {
    load_cached<kThreads, kConfig.paged, kConfig.fp8_kv>(k_, params_.k, params_.pages,
                                                         key_rows(step), column, column == 0);
  }
  RAPT_INLINE void load_values(const Iteration& step) const {
    const int column = kConfig.resident() ? 0 : params_.column_block * kConfig.chunk;
    load_cached<kThreads, kConfig.paged, kConfig.fp8_kv>(v_, params_.v, params_.pages,
                                                         key_rows(step), column, true);
  }

  template <bool kFp8, OperandShape kShape>
  static RAPT_INLINE void widen(const Operand<kShape>& operand) {
    if constexpr (kFp8) {
      ptx::cp_async_commit();
      ptx::cp_async_wait<0>();
      operand.template widen<kScores.type>(RowLoader<kShape.tile, kThreads>{ptx::thread_here()});
    }
  }

  /// Of q, k or v.
  [[nodiscard]] RAPT_INLINE float descale(int which) const {
    return descale_at(params_.descale[which], work_tile_.sequence.batch, kv_head_);
  }

  template <int kCount>
  static RAPT_INLINE void gemm(float (&values)[kCount], float factor) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= factor;
  }

  [[nodiscard]] RAPT_INLINE Rows key_rows(const Iteration& step) const {
    return Rows::keys(work_tile_.sequence, kv_head_, step.tile * kKeys);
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
  ForwardSoftmax<kScores.type, kConfig.planes> softmax_[kFragments];
  float out_[kFragments][kConfig.columns(kConfig.value_dim) / 2] = {};
};

constexpr auto kForward = RAPT_CONFIG(ForwardConfig);

extern "C" __global__ void __launch_bounds__(kForward.threads(), 1)
    rapt_portable_forward(const __grid_constant__ ForwardParams params) {
  constexpr u32 kItem = kForward.shared_map().work_tile;
  if (const WorkTile* work_tile =
          take_item(params, params.schedule, ptx::dynamic_shared() + kItem)) {
    Forward<kForward>(params, *work_tile).run();
  }
}

}  // namespace rapt::cuda::portable
