// Attention backward on any GPU from compute capability 8.0 on.
//
// The products are those of hopper/backward/kernel.cu. A block does one tile of keys of one key
// head, each warp 16 or 32 of them, and goes through the tiles of queries. A step has two phases
// with a barrier after each. In the first, every warp works on its own keys and leaves their dS in
// shared memory. In the second the warps share out dQ, while the next step's tiles load.
//
// A head too wide for shared memory is streamed in chunks, K and V included, and each launch makes
// one chunk of the gradients' columns.

#include "cuda/families/portable/products.cuh"
#include "cuda/families/portable/take_item.cuh"
#include "cuda/kernels/tiles/score_gradient.cuh"
#include "cuda/kernels/tiles/walk.cuh"
#include "cuda/kernels/tiles/write_gradients.cuh"

namespace rapt::cuda::portable {

template <BackwardConfig kConfig>
class Backward {
 public:
  RAPT_INLINE Backward(const BackwardParams& params, const WorkTile& work_tile)
      : params_(params),
        work_tile_(work_tile),
        walk_(params.scores.mask_cells, work_tile, params.sums) {}

  RAPT_INLINE void run() {
    if constexpr (kConfig.planes > 1) clear_largest(0);
    Iteration step = walk_.next();
    if (kResident && step.flags != 0) {
      load_keys(0, kDk);
      load_step(step, 0, 0);
    }
#pragma unroll 1
    while (step.flags != 0) {
      step = run_step(step);
      ++count_;
    }
    __syncthreads();
    report();

    if constexpr (kConfig.split) {
      if (!sums_.template join_splits<kKeys, kThreads>(params_.sums, work_tile_, threadIdx.x))
        return;
    }
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if constexpr (kDv) write_keys<false>(i, fragments_of(sums_.dv)[i]);
      if constexpr (kDk) write_keys<true>(i, fragments_of(sums_.dk)[i]);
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
  static constexpr bool kResident = kConfig.resident();
  static constexpr bool kDk = kConfig.makes_dk_dq;
  static constexpr bool kDv = kConfig.makes_dv;

  // The warps tile dQ as nearly square as its columns allow, which reads least shared memory.
  static constexpr int kDqTileColumns = kConfig.k().tile.columns;
  static constexpr int kDqFragments = kDqTileColumns % (8 * kConfig.warps) == 0 ? 2 : 1;
  static constexpr int kDqWarpsDown = kQueries / (kWarpRows * kDqFragments);
  static constexpr int kDqColumns = kDqTileColumns / (kConfig.warps / kDqWarpsDown);

  static constexpr int kFragments = kConfig.fragments;
  static constexpr int kPassQueries = kQueries / kConfig.passes;
  using Math = Products<kType, kConfig.planes>;
  using Left = typename Math::template Left<kPassQueries>;
  using Gradient = ScoreGradient<kScores, kPassQueries>;
  using Fragment = float[kPassQueries / 2];

  /// Returns the next step.
  RAPT_INLINE Iteration run_step(const Iteration& step) {
    Iteration next{};
    if constexpr (kConfig.double_buffer) next = walk_.next();
    if constexpr (kResident) {
      finish_loads();
      if (kConfig.double_buffer && next.flags != 0) load_step(next, 1 - slot(), 0);
    } else {
      load_chunk(step, 0, kDk);
    }
    const SumOrder turn = kDk ? take_turn(step) : SumOrder::only();
#pragma unroll 1
    for (int query = 0; query < kQueries; query += kPassQueries) {
      if (sees_any(step, query)) {
        add_key_gradients(step, query);
      } else if constexpr (kDk) {
        const u32 zeros[kPassQueries / 4] = {};
        for (int i = 0; i < kFragments; ++i) ds_.write(zeros, 0, row(i), query);
      }
    }

    if constexpr (!kConfig.double_buffer) next = walk_.next();
    if constexpr (kDk || !kConfig.double_buffer) __syncthreads();
    if (kResident && !kConfig.double_buffer && next.flags != 0) load_step(next, 0, 0);
    if constexpr (kDk) add_dq(step, turn);
    return next;
  }

  /// On the diagonal, and past the last key, some warps have nothing to do. They may skip it unless
  /// it has barriers.
  [[nodiscard]] RAPT_INLINE bool sees_any(const Iteration& step, int query) const {
    if (!kResident || kConfig.planes > 1 || (step.flags & kPartialByBand) == 0) return true;
    const Range keys{first_key(0), first_key(kFragments)};
    const int first = step.tile * kQueries + query;
    return ptx::any(
        !work_tile_.sequence.queries_of_any(keys).intersect({first, first + kPassQueries}).empty());
  }

  /// The first phase, for the step's queries from `query` on. Leaves their dS in shared memory.
  RAPT_INLINE void add_key_gradients(const Iteration& step, int query) {
    const auto queries = q(slot()).from_row(query);
    const auto douts = dout(slot()).from_row(query);
    Fragment scores[kFragments] = {};
    Fragment dp[kFragments] = {};
#pragma unroll 1
    for (int column = 0; column < kConfig.chunks() * kConfig.chunk; column += kConfig.chunk) {
      if (!kResident && column + query > 0) load_chunk(step, column, kDk);
      if (column < kConfig.head_dim) {
        Math::template rows_by_rows<kKeyColumns, true>(scores, k_, row(0), queries);
      }
      if (kDk && column < kConfig.value_dim) {
        Math::template rows_by_rows<kValueColumns, true>(dp, v_, row(0), douts);
      }
    }
    if constexpr (!kResident) load_chunk(step, params_.column_block * kConfig.chunk, false);

    Left kept[kFragments];
    Left ds[kFragments];
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const typename Gradient::Rules rules(params_.scores, work_tile_.sequence, step.head,
                                           first_key(i), step.tile * kQueries + query, step.flags,
                                           dropout_key_);
      const Gradient gradient(rules, record(), ptx::uniform(record().summary.shifted) != 0, query);
      Math::apply_row_scales(scores[i], k_, row(i), queries);
      if constexpr (kDk) {
        Math::apply_row_scales(dp[i], v_, row(i), douts);
        gradient.probabilities(scores[i], dp[i], {}, params_.scores.scale_log2);
        gradient.gradients(scores[i], dp[i]);
        share(dp[i], ds[i], row(i), query);
      } else {
        gradient.probabilities(scores[i], {}, params_.scores.scale_log2);
      }
      if constexpr (kDv && kConfig.planes == 1) {
        gradient.pack_kept(scores[i], kept[i].planes[0].pairs);
      } else if constexpr (kDv) {
        rules.drop(scores[i]);
        kept[i].set(scores[i], douts.units());
      }
    }
    if constexpr (kDv) Math::registers_by_columns(fragments_of(sums_.dv), kept, douts);
    if constexpr (kDk) {
      if constexpr (kConfig.planes > 1) ds[0].set(dp[0], queries.units());
      Math::registers_by_columns(fragments_of(sums_.dk), ds, queries);
    }
  }

  /// dQ sums over the keys of all warps, so each query's planes of dS need one unit in all.
  RAPT_INLINE void share(const Fragment& gradients, Left& ds, int key, int query) const {
    if constexpr (kConfig.planes == 1) {
      ds.set(gradients, nullptr);
    } else {
      const float* const key_units = k_.units() + key + lane_row();
      Fragment joined;
#pragma unroll
      for (int i = 0; i < kPassQueries / 2; ++i)
        joined[i] = gradients[i] * key_units[8 * half_of(i)];
      raise_to_column_maxima(largest(0) + query, joined);
      clear_largest(1);
      __syncthreads();
      ds.split(joined,
               [&](int i) { return RowScale::of(of_column(largest(0) + query, i)).to_planes; });
    }
#pragma unroll
    for (int plane = 0; plane < kConfig.planes; ++plane) {
      ds_.write(ds.planes[plane].pairs, plane, key, query);
    }
  }

  /// Each query's largest dS, in this step or the one `ahead`. Two sets alternate, so that one can
  /// be cleared.
  [[nodiscard]] RAPT_INLINE float* largest(int ahead) const {
    return ds_.units() + (count_ + ahead) % 2 * kQueries;
  }
  RAPT_INLINE void clear_largest(int ahead) const {
    if (warp_ == 0) reinterpret_cast<float2*>(largest(ahead))[ptx::lane()] = {};
  }

  /// One warp reports the last step's dQ and another waits for this one's turn, while the rest go
  /// on. The step's barriers pass both on to the block.
  RAPT_INLINE SumOrder take_turn(const Iteration& step) {
    const SumOrder turn =
        sum_order_at(record().summary, work_tile_.tile, params_.sums.repeatable, walk_.rank(step))
            .uniform();
    report();
    if (warp_ == 1) wait_for_count(counter(walk_.number(step)), turn.after());
    return turn;
  }

  /// Counts the last step's part of dQ as landed. The block must have synchronised since.
  RAPT_INLINE void report() const {
    if (warp_ == 0 && unreported_ >= 0) report_warp(counter(unreported_));
  }

  /// The second phase.
  RAPT_INLINE void add_dq(const Iteration& step, SumOrder turn) {
    const u32 warp = ptx::thread_here() / ptx::kWarpThreads;
    const int first_row = warp % kDqWarpsDown * kDqFragments * kWarpRows;
    const int first_column = warp / kDqWarpsDown * kDqColumns;
    float dq[kDqFragments][kDqColumns / 2] = {};
    Math::columns_by_columns(dq, ds_, first_row, k_, first_column);

    const Range own = own_columns(kConfig.head_dim);
    const Range columns =
        own.intersect({own.begin + first_column, own.begin + first_column + kDqColumns});
    const i64 number = walk_.number(step);
    unreported_ = turn.last() ? -1 : number;
    float* const sum = params_.sums.dq.sums + number * kConfig.dq_floats();
#pragma unroll
    for (int i = 0; i < kDqFragments; ++i) {
      if constexpr (kConfig.planes > 1) {
        const float* const rows = largest(0) + first_row + i * kWarpRows + lane_row();
#pragma unroll
        for (int j = 0; j < kDqColumns / 2; ++j) {
          dq[i][j] *= RowScale::for_product(RowScale::of(rows[8 * half_of(j)]).value);
        }
      }
      SumPart<kThreads>(sum + i * kDqColumns / 2 * kThreads, ptx::thread_here()).join(dq[i], turn);
      if (!turn.last()) continue;
      write_query_gradient<kType>(params_.sums, params_.scores, work_tile_.sequence, step.head,
                                  step.tile * kQueries + first_row + i * kWarpRows, columns, dq[i],
                                  Unstaged{});
    }
  }

  RAPT_INLINE void load_chunk(const Iteration& step, int column, bool with_values) const {
    __syncthreads();
    load_keys(column, with_values);
    load_step(step, 0, column);
    finish_loads();
  }

  RAPT_INLINE void load_keys(int column, bool with_values) const {
    const int kv_head = static_cast<u32>(work_tile_.head) / params_.sums.splits;
    const auto rows = Rows::keys(work_tile_.sequence, kv_head, work_tile_.tile * kKeys);
    k_.template load<kThreads>(params_.k, rows, column, column == 0);
    if (with_values) v_.template load<kThreads>(params_.v, rows, column, column == 0);
  }

  RAPT_INLINE void load_step(const Iteration& step, int slot, int column) const {
    const auto rows = Rows::queries(work_tile_.sequence, step.head, step.tile * kQueries);
    q(slot).template load<kThreads>(params_.q, rows, column, column == 0);
    dout(slot).template load<kThreads>(params_.dout, rows, column, column == 0);
    const u32 byte = 16 * ptx::thread_here();
    if (column == 0 && byte < sizeof(LseDeltaTile)) {
      ptx::cp_async<16>(
          record_address(slot) + byte,
          reinterpret_cast<const char*>(params_.sums.records + walk_.number(step)) + byte);
    }
  }

  template <bool kIsDk, int kCount>
  RAPT_INLINE void write_keys(int fragment, const float (&values)[kCount]) const {
    write_key_gradient<kType, kIsDk>(params_.sums, params_.scores, work_tile_, first_key(fragment),
                                     own_columns(kIsDk ? kConfig.head_dim : kConfig.value_dim),
                                     values, Unstaged{});
  }

  template <int kCount>
  static RAPT_INLINE auto& fragments_of(float (&sums)[kCount]) {
    return reinterpret_cast<float(&)[kFragments][kCount / kFragments]>(sums);
  }

  [[nodiscard]] RAPT_INLINE const LseDeltaTile& record() const {
    return ptx::shared_object<const LseDeltaTile>(record_address(slot()));
  }
  static RAPT_INLINE auto q(int slot) {
    constexpr OperandShape kShape = kConfig.q();
    return Operand<kShape>(ptx::dynamic_shared() + kMap.q + slot * kShape.bytes());
  }
  static RAPT_INLINE auto dout(int slot) {
    constexpr OperandShape kShape = kConfig.dout();
    return Operand<kShape>(ptx::dynamic_shared() + kMap.dout + slot * kShape.bytes());
  }
  static RAPT_INLINE u32 record_address(int slot) {
    return ptx::dynamic_shared() + kMap.records + slot * sizeof(LseDeltaTile);
  }
  [[nodiscard]] RAPT_INLINE int* counter(i64 number) const {
    constexpr int kCounters = kConfig.dq_counters();
    return params_.sums.dq.counters + number * kCounters + params_.column_block;
  }
  [[nodiscard]] RAPT_INLINE Range own_columns(int dim) const {
    return tile_range(kResident ? 0 : params_.column_block, kConfig.chunk).intersect({0, dim});
  }
  [[nodiscard]] RAPT_INLINE int slot() const { return count_ % kConfig.step_slots(); }
  [[nodiscard]] RAPT_INLINE int row(int fragment) const {
    return (warp_ * kFragments + fragment) * kWarpRows;
  }
  [[nodiscard]] RAPT_INLINE int first_key(int fragment) const {
    return work_tile_.tile * kKeys + row(fragment);
  }

  const BackwardParams& params_;
  const WorkTile& work_tile_;
  TileIterator<QueryTiles<kScores.mask, kQueries, kKeys>> walk_;
  int warp_ = ptx::warp();
  u32 count_ = 0;        ///< Of steps.
  int unreported_ = -1;  ///< The sum of dQ that the last step added to.
  u64 dropout_key_ = load_dropout_key<kScores>(params_.scores);
  Operand<kConfig.k()> k_{ptx::dynamic_shared() + kMap.k};
  Operand<kConfig.v()> v_{ptx::dynamic_shared() + kMap.v};
  Operand<kConfig.ds()> ds_{ptx::dynamic_shared() + kMap.ds};
  KeyGradients<kDk ? kFragments * kKeyColumns : 0, kDv ? kFragments * kValueColumns : 0> sums_;
};

constexpr auto kBackward = RAPT_CONFIG(BackwardConfig);

extern "C" __global__ void __launch_bounds__(kBackward.threads(), 1)
    rapt_portable_backward(const __grid_constant__ BackwardParams params) {
  constexpr u32 kItem = kBackward.shared_map().work_tile;
  if (const WorkTile* work_tile =
          take_item(params, params.schedule, ptx::dynamic_shared() + kItem)) {
    Backward<kBackward>(params, *work_tile).run();
  }
}

}  // namespace rapt::cuda::portable
