// Attention backward on any GPU from compute capability 8.0 on, with the five GEMMs that
// hopper/backward/kernel.cu lists. As in FlashAttention-2, a CTA owns a tile of keys and loops over
// the tiles of queries. Unlike there, the loop also covers a GQA group, and dQ is summed as
// tiles/ordered_sum.cuh describes.
//
// Each warp owns 16 or 32 keys. An iteration has two halves, each after a CTA barrier. In the
// first, a warp adds to its dK and dV and leaves its dS in shared memory. In the second the warps
// divide dQ = dS K among them, while the next Q and dO load. Shared memory holds K, V, Q, dO, dS,
// any tiled bias, and the queries' LSE and delta. A head too wide for that is streamed in chunks, K
// and V included, and each launch computes one chunk of the gradients' columns.

#include "cuda/families/portable/gemm.cuh"
#include "cuda/families/portable/work_tile.cuh"
#include "cuda/kernels/mma_sync/bias_tile.cuh"
#include "cuda/kernels/tiles/score_gradient.cuh"
#include "cuda/kernels/tiles/tile_iterator.cuh"
#include "cuda/kernels/tiles/write_gradients.cuh"

namespace rapt::cuda::portable {

template <BackwardConfig kConfig>
class Backward {
 public:
  RAPT_INLINE Backward(const BackwardParams& params, const WorkTile& work_tile)
      : params_(params), work_tile_(work_tile), tiles_(params.scores, work_tile, params.sums) {}

  RAPT_INLINE void run() {
    if constexpr (kConfig.terms > 1) clear_ds_max(0);
    Iteration iteration = tiles_.next();
    if (kResident && iteration.flags != 0) {
      load_keys(0, kDk);
      load_queries(iteration, 0, 0);
    }
#pragma unroll 1
    while (iteration.flags != 0) {
      iteration = run_iteration(iteration);
      ++count_;
    }
    __syncthreads();
    signal_dq();

    if constexpr (kConfig.split) {
      if (!dkv_.template reduce_splits<kKeys, kThreads>(params_.sums, work_tile_, threadIdx.x))
        return;
    }
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if constexpr (kDv) store_dkv<false>(i, fragments_of(dkv_.dv)[i]);
      if constexpr (kDk) store_dkv<true>(i, fragments_of(dkv_.dk)[i]);
    }
  }

 private:
  static constexpr auto kMap = kConfig.shared_map();
  static constexpr ScoreOptions kScores = kConfig.scores;
  static constexpr Scalar kType = kScores.type;
  static constexpr int kThreads = kConfig.threads();
  static constexpr int kQueries = kConfig.queries();
  static constexpr int kKeys = kConfig.keys();
  static constexpr int kKeyColumns = kConfig.columns(kConfig.head_dim);
  static constexpr int kValueColumns = kConfig.columns(kConfig.value_dim);
  static constexpr TileShape kBias = kConfig.bias();
  static constexpr bool kResident = kConfig.resident();
  static constexpr bool kDk = kConfig.computes_dk_dq;
  static constexpr bool kDv = kConfig.computes_dv;

  // The warps tile dQ as nearly square as its columns allow, which reads least shared memory.
  static constexpr int kDqTileColumns = kConfig.k().tile.columns;
  static constexpr int kDqFragments = kDqTileColumns % (8 * kConfig.warps) == 0 ? 2 : 1;
  static constexpr int kDqWarpsDown = kQueries / (kWarpRows * kDqFragments);
  static constexpr int kDqColumns = kDqTileColumns / (kConfig.warps / kDqWarpsDown);

  static constexpr int kFragments = kConfig.fragments();
  static constexpr int kPassQueries = kQueries / kConfig.passes;
  using Gemm = WarpGemm<kType, kConfig.terms>;
  using Registers = typename Gemm::template Registers<kPassQueries>;
  using Gradient = ScoreGradient<kScores, kPassQueries>;
  using Fragment = float[kPassQueries / 2];

  /// Returns the next iteration.
  RAPT_INLINE Iteration run_iteration(const Iteration& iteration) {
    Iteration next{};
    if constexpr (kConfig.double_buffer) next = tiles_.next();
    if constexpr (kResident) {
      finish_loads();
      if (kConfig.double_buffer && next.flags != 0) load_queries(next, 1 - stage(), 0);
    } else {
      load_chunk(iteration, 0, kDk);
    }
    const SumOrder order = kDk ? wait_for_dq_order(iteration) : SumOrder::only();
#pragma unroll 1
    for (int query = 0; query < kQueries; query += kPassQueries) {
      if (any_visible(iteration, query)) {
        add_dkv(iteration, query);
      } else if constexpr (kDk) {
        const u32 zeros[kPassQueries / 4] = {};
        for (int i = 0; i < kFragments; ++i) ds_.write(zeros, 0, row(i), query);
      }
    }

    if constexpr (!kConfig.double_buffer) next = tiles_.next();
    if constexpr (kDk || !kConfig.double_buffer) __syncthreads();
    if (kResident && !kConfig.double_buffer && next.flags != 0) load_queries(next, 0, 0);
    if constexpr (kDk) add_dq(iteration, order);
    return next;
  }

  /// Warps whose scores are all masked may skip `add_dkv`, unless it contains barriers.
  [[nodiscard]] RAPT_INLINE bool any_visible(const Iteration& iteration, int query) const {
    if (!kResident || kConfig.terms > 1 || (iteration.flags & kPartialByBand) == 0) return true;
    const Range keys{first_key(0), first_key(kFragments)};
    const int first = iteration.tile * kQueries + query;
    return ptx::any(
        !work_tile_.sequence.queries_of_any(keys).intersect({first, first + kPassQueries}).empty());
  }

  /// The first half of an iteration, for one pass's queries, from `query` on.
  RAPT_INLINE void add_dkv(const Iteration& iteration, int query) {
    const auto queries = q(stage()).from_row(query);
    const auto douts = dout(stage()).from_row(query);
    Fragment scores[kFragments] = {};
    Fragment dp[kFragments] = {};
#pragma unroll 1
    for (int column = 0; column < kConfig.chunks() * kConfig.chunk; column += kConfig.chunk) {
      if (!kResident && column + query > 0) load_chunk(iteration, column, kDk);
      if (column < kConfig.head_dim) {
        Gemm::template nt<kKeyColumns, true>(scores, k_, row(0), queries);
      }
      if (kDk && column < kConfig.value_dim) {
        Gemm::template nt<kValueColumns, true>(dp, v_, row(0), douts);
      }
    }
    if constexpr (!kResident) load_chunk(iteration, params_.column_block * kConfig.chunk, false);

    Registers p[kFragments];
    Registers ds[kFragments];
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const typename Gradient::Rules rules(params_.scores, work_tile_.sequence, iteration.head,
                                           first_key(i), iteration.tile * kQueries + query,
                                           iteration.flags, dropout_key_);
      const Gradient gradient(rules, lse_delta(), ptx::uniform(lse_delta().summary.shifted) != 0,
                              query);
      const BiasTile bias{kBias, bias_address(stage()), query, row(i)};
      Gemm::apply_row_scales(scores[i], k_, row(i), queries);
      if constexpr (kDk) {
        Gemm::apply_row_scales(dp[i], v_, row(i), douts);
        gradient.probabilities(scores[i], dp[i], bias, params_.scores.scale_log2, [] {});
        gradient.gradients(scores[i], dp[i]);
        store_ds(dp[i], ds[i], row(i), query);
      } else {
        gradient.probabilities(scores[i], bias, params_.scores.scale_log2);
      }
      if constexpr (kDv && kConfig.terms == 1) {
        gradient.pack_kept(scores[i], p[i].terms[0].pairs);
      } else if constexpr (kDv) {
        rules.drop(scores[i]);
        p[i].set(scores[i], douts.row_scales());
      }
    }
    if constexpr (kDv) Gemm::nn(fragments_of(dkv_.dv), p, douts);
    if constexpr (kDk) {
      if constexpr (kConfig.terms > 1) ds[0].set(dp[0], queries.row_scales());
      Gemm::nn(fragments_of(dkv_.dk), ds, queries);
    }
  }

  /// Writes dS to shared memory. dQ sums over the keys of all warps, so in float32 they must agree
  /// on one row scale for each query.
  RAPT_INLINE void store_ds(const Fragment& gradients, Registers& ds, int key, int query) const {
    if constexpr (kConfig.terms == 1) {
      ds.set(gradients, nullptr);
    } else {
      const float* const key_scales = k_.row_scales() + key + lane_row();
      Fragment folded;
#pragma unroll
      for (int i = 0; i < kPassQueries / 2; ++i)
        folded[i] = gradients[i] * key_scales[8 * half_of(i)];
      update_column_maxima(ds_max(0) + query, folded);
      clear_ds_max(1);
      __syncthreads();
      ds.set_terms(folded, [&](int i) {
        return RowScale::of(column_value(ds_max(0) + query, i)).multiplier;
      });
    }
#pragma unroll
    for (int term = 0; term < kConfig.terms; ++term) {
      ds_.write(ds.terms[term].pairs, term, key, query);
    }
  }

  /// Each query's largest |dS|, in this iteration (`ahead` = 0) or the next. Two buffers alternate,
  /// so that one can be cleared while the other is in use.
  [[nodiscard]] RAPT_INLINE float* ds_max(int ahead) const {
    return ds_.row_scales() + (count_ + ahead) % 2 * kQueries;
  }
  RAPT_INLINE void clear_ds_max(int ahead) const {
    if (warp_ == 0) reinterpret_cast<float2*>(ds_max(ahead))[ptx::lane()] = {};
  }

  /// Warp 0 signals the previous iteration's dQ, and warp 1 waits until this one's may be added.
  /// The other warps go on, and the iteration's barriers extend both orderings to them.
  RAPT_INLINE SumOrder wait_for_dq_order(const Iteration& iteration) {
    const SumOrder order = sum_order_at(lse_delta().summary, work_tile_.tile,
                                        params_.sums.repeatable, tiles_.rank(iteration))
                               .uniform();
    signal_dq();
    if (warp_ == 1) wait_for_count(counter(tiles_.number(iteration)), order.after());
    return order;
  }

  /// Counts the previous iteration's dQ as added. The CTA must have synchronised since then.
  RAPT_INLINE void signal_dq() const {
    if (warp_ == 0 && unsignalled_ >= 0) signal_from_warp(counter(unsignalled_));
  }

  /// The second half of an iteration.
  RAPT_INLINE void add_dq(const Iteration& iteration, SumOrder order) {
    const u32 warp = ptx::thread_here() / ptx::kWarpThreads;
    const int first_row = warp % kDqWarpsDown * kDqFragments * kWarpRows;
    const int first_column = warp / kDqWarpsDown * kDqColumns;
    float dq[kDqFragments][kDqColumns / 2] = {};
    Gemm::tn(dq, ds_, first_row, k_, first_column);

    const Range own = own_columns(kConfig.head_dim);
    const Range columns =
        own.intersect({own.begin + first_column, own.begin + first_column + kDqColumns});
    const i64 number = tiles_.number(iteration);
    unsignalled_ = order.last() ? -1 : number;
    float* const sum = params_.sums.dq.sums + number * kConfig.dq_floats();
#pragma unroll
    for (int i = 0; i < kDqFragments; ++i) {
      if constexpr (kConfig.terms > 1) {
        const float* const rows = ds_max(0) + first_row + i * kWarpRows + lane_row();
#pragma unroll
        for (int j = 0; j < kDqColumns / 2; ++j) {
          dq[i][j] *= RowScale::for_gemm(RowScale::of(rows[8 * half_of(j)]).value);
        }
      }
      GlobalAccumulator<kThreads>(sum + i * kDqColumns / 2 * kThreads, ptx::thread_here())
          .reduce(dq[i], order);
      if (!order.last()) continue;
      write_dq<kType>(params_.sums, params_.scores, work_tile_.sequence, iteration.head,
                      iteration.tile * kQueries + first_row + i * kWarpRows, columns, dq[i],
                      staging<kConfig.lean>());
    }
  }

  RAPT_INLINE void load_chunk(const Iteration& iteration, int column, bool with_values) const {
    __syncthreads();
    load_keys(column, with_values);
    load_queries(iteration, 0, column);
    finish_loads();
  }

  RAPT_INLINE void load_keys(int column, bool with_values) const {
    const int kv_head = static_cast<u32>(work_tile_.head) / params_.sums.splits;
    const auto rows = Rows::keys(work_tile_.sequence, kv_head, work_tile_.tile * kKeys);
    k_.template load<kThreads>(params_.k, rows, column, column == 0);
    if (with_values) v_.template load<kThreads>(params_.v, rows, column, column == 0);
  }

  RAPT_INLINE void load_queries(const Iteration& iteration, int stage, int column) const {
    const auto rows = Rows::queries(work_tile_.sequence, iteration.head, iteration.tile * kQueries);
    q(stage).template load<kThreads>(params_.q, rows, column, column == 0);
    dout(stage).template load<kThreads>(params_.dout, rows, column, column == 0);
    const Sequence& sequence = work_tile_.sequence;
    load_bias_tile<kBias, kThreads>(bias_address(stage), params_.bias.layout, sequence.batch,
                                    iteration.head, {iteration.tile * kQueries, sequence.q_rows},
                                    {work_tile_.tile * kKeys, sequence.k_rows});
    const u32 byte = 16 * ptx::thread_here();
    if (column == 0 && byte < sizeof(LseDeltaTile)) {
      ptx::cp_async<16>(
          lse_delta_address(stage) + byte,
          reinterpret_cast<const char*>(params_.sums.lse_delta + tiles_.number(iteration)) + byte);
    }
  }

  template <bool kIsDk, int kCount>
  RAPT_INLINE void store_dkv(int fragment, const float (&values)[kCount]) const {
    write_dkv<kType, kIsDk>(params_.sums, params_.scores, work_tile_, first_key(fragment),
                            own_columns(kIsDk ? kConfig.head_dim : kConfig.value_dim), values,
                            staging<kConfig.lean>());
  }

  template <int kCount>
  static RAPT_INLINE auto& fragments_of(float (&sums)[kCount]) {
    return reinterpret_cast<float(&)[kFragments][kCount / kFragments]>(sums);
  }

  [[nodiscard]] RAPT_INLINE const LseDeltaTile& lse_delta() const {
    return ptx::shared_object<const LseDeltaTile>(lse_delta_address(stage()));
  }
  static RAPT_INLINE auto q(int stage) {
    constexpr OperandShape kShape = kConfig.q();
    return Operand<kShape>(ptx::dynamic_shared() + kMap.q + stage * kShape.bytes());
  }
  static RAPT_INLINE auto dout(int stage) {
    constexpr OperandShape kShape = kConfig.dout();
    return Operand<kShape>(ptx::dynamic_shared() + kMap.dout + stage * kShape.bytes());
  }
  static RAPT_INLINE u32 bias_address(int stage) {
    return ptx::dynamic_shared() + kMap.bias + stage * kBias.bytes();
  }
  static RAPT_INLINE u32 lse_delta_address(int stage) {
    return ptx::dynamic_shared() + kMap.lse_delta + stage * sizeof(LseDeltaTile);
  }
  [[nodiscard]] RAPT_INLINE int* counter(i64 number) const {
    constexpr int kCounters = kConfig.dq_counters();
    return params_.sums.dq.counters + number * kCounters + params_.column_block;
  }
  [[nodiscard]] RAPT_INLINE Range own_columns(int dim) const {
    return tile_range(kResident ? 0 : params_.column_block, kConfig.chunk).intersect({0, dim});
  }
  [[nodiscard]] RAPT_INLINE int stage() const { return count_ % kConfig.q_stages(); }
  [[nodiscard]] RAPT_INLINE int row(int fragment) const {
    return (warp_ * kFragments + fragment) * kWarpRows;
  }
  [[nodiscard]] RAPT_INLINE int first_key(int fragment) const {
    return work_tile_.tile * kKeys + row(fragment);
  }

  const BackwardParams& params_;
  const WorkTile& work_tile_;
  TileIterator<QueryTiles<kScores, kQueries, kKeys>> tiles_;
  int warp_ = ptx::warp();
  u32 count_ = 0;         ///< Of finished iterations.
  int unsignalled_ = -1;  ///< The tile of dQ that the previous iteration added to, if any.
  u64 dropout_key_ = load_dropout_key<kScores>(params_.scores);
  Operand<kConfig.k()> k_{ptx::dynamic_shared() + kMap.k};
  Operand<kConfig.v()> v_{ptx::dynamic_shared() + kMap.v};
  Operand<kConfig.ds()> ds_{ptx::dynamic_shared() + kMap.ds};
  DkvAccumulator<kDk ? kFragments * kKeyColumns : 0, kDv ? kFragments * kValueColumns : 0> dkv_;
};

constexpr auto kBackward = RAPT_CONFIG(BackwardConfig);

extern "C" __global__ void __launch_bounds__(kBackward.threads(), 1)
    rapt_portable_backward(const __grid_constant__ BackwardParams params) {
  constexpr u32 kOffset = kBackward.shared_map().work_tile;
  if constexpr (kBackward.persistent) {
    take_work_tiles<kOffset>(
        params, [&](const WorkTile& work_tile) { Backward<kBackward>(params, work_tile).run(); });
  } else {
    const WorkTile* work_tile = fetch_work_tile<kOffset>(params);
    if (work_tile != nullptr) Backward<kBackward>(params, *work_tile).run();
  }
}

}  // namespace rapt::cuda::portable
