// Attention backward on Hopper for latent heads with lists of keys. The values are the keys' first
// 512 columns.
//
// A work tile is 64 heads of one query. Their Q and dO stay in shared memory and their dQ in
// registers, which leaves room for one tile of keys. For each tile:
//
//   first consumer            second consumer            both, each for half of the columns
//   S = Q K^T, and from it P  dP = dO V^T, and then dS   dQ += dS K, which frees the tile
//                                                        dK += dS^T Q and dV += P^T dO
//
// The next tile is gathered during the last step, which adds to float32 sums in global memory and
// takes the longest. Those sums outgrow L2 on long sequences. So each list is taken in windows of
// positions, from the one that CTA 0 is in. All CTAs then add to about the same window at any time.

#include "cuda/families/latent/backward_config.hpp"
#include "cuda/families/latent/gather.cuh"
#include "cuda/kernels/tiles/atomic_sum.cuh"
#include "cuda/kernels/tiles/chosen_query.cuh"
#include "cuda/kernels/tiles/score_gradient.cuh"
#include "cuda/kernels/tiles/store.cuh"

namespace rapt::cuda::hopper::latent {
namespace {

constexpr auto kConfig = RAPT_CONFIG(BackwardConfig);
constexpr auto kMap = kConfig.shared_map();
constexpr Scalar kType = kConfig.scores.type;
constexpr TileShape kBody = tile_of(kWidestValue);
constexpr TileShape kTail = kConfig.tail_tile();
constexpr TileShape kScoreTile = tile_of(kKeys);
constexpr bool kHasTail = kTail.columns > 0;
constexpr int kHalf = kBody.columns / 2;
constexpr int kTailHalf = kTail.panel_columns();
constexpr int kLoaderWarps = 3;

using Rows = TileRows<4>;

struct Work {
  WorkTile query;
  Rows rows;
  int kv_head;  ///< Negative if there is no more work.
};
static_assert(sizeof(Work) <= BackwardConfig::kWorkBytes);

struct Shared {
  u32 base = ptx::dynamic_shared();
  Pipeline<BackwardConfig::kWorkStages, BackwardConfig::kWorkBytes> work_pipeline{
      base + kMap.work_pipeline};
  Pipeline<BackwardConfig::kFeedStages, BackwardConfig::kFeedBytes> feed_pipeline{
      base + kMap.feed_pipeline};
  Pipeline<1> query_pipeline{base + kMap.query_pipeline};  ///< Of Q and dO.
  Pipeline<1> key_pipeline{base + kMap.key_pipeline};
};

/// The sums of two windows fit L2, unless that would take more passes over a list than there is
/// time for.
RAPT_INLINE u32 window_count(int keys) {
  constexpr int kWindowKeys = 4096;
  constexpr int kMostWindows = 16;
  return keys <= 2 * kWindowKeys ? 1 : min(ceil_div(keys, kWindowKeys), int{kMostWindows});
}

RAPT_INLINE void feed_query(const BackwardParams& params, Shared& shared, const Stage& stage) {
  Work& work = stage.message<Work>();
  const Sequence& sequence = work.query.sequence;
  u32 kv_head = work.query.head;
  const int first = divmod(kv_head, ceil_div<u32>(params.group, kWarpgroupRows)) * kWarpgroupRows;
  work.rows = {static_cast<int>(kv_head) * params.group + first, work.query.tile,
               params.group - first, 1};
  work.kv_head = kv_head;
  stage.publish();
  const KeyChoice choice{params.choice.entries, kConfig.index_block};
  const KeyList list(params.key_indices, choice, sequence, kv_head, work.rows.query);
  prefetch_list(list, {0, choice.slots()});
  Feed<false, true, decltype(shared.feed_pipeline)> feed(shared.feed_pipeline, params.pages,
                                                         sequence);
  const u32 windows = window_count(sequence.k_rows);
  volatile u32& leader = *params.leading_window;
  u32 window = ptx::uniform(leader) % windows + (blockIdx.x == 0 ? 1 : 0);
#pragma unroll 1
  for (u32 left = windows; left > 0; --left, ++window) {
    if (window == windows) window = 0;
    if (blockIdx.x == 0) leader = window;
    feed.add_list<4>(list, {0, choice.slots()}, work.rows.query,
                     tile_range(window, ceil_div<u32>(sequence.k_rows, windows)));
  }
  feed.end_list(params.status);
}

RAPT_INLINE void schedule(const BackwardParams& params) {
  Shared shared;
  const Schedule& tiles = params.schedule.tiles;
  const u32 preassigned = preassigned_blocks(tiles);
  u32 number = blockIdx.x < preassigned ? blockIdx.x : next_work_index(tiles, preassigned);
#pragma unroll 1
  while (number < params.schedule.count) {
    WorkTile query;
    if (find_query(params.schedule, number, query) && query.sequence.index >= 0) {
      const Stage stage = shared.work_pipeline.next_empty();
      stage.message<Work>().query = query;
      __syncwarp();
      feed_query(params, shared, stage);
    }
    number =
        tiles.tile_counter != nullptr ? next_work_index(tiles, preassigned) : number + gridDim.x;
  }
  end_work<Work>(shared.work_pipeline.next_empty());
}

RAPT_INLINE void load(const BackwardParams& params) {
  constexpr int kThreads = kLoaderWarps * ptx::kWarpThreads;
  using Body = Gather<kBody, kBody.columns, kThreads>;
  using Tail = Gather<kTail, kConfig.head_dim, kThreads>;
  Shared shared;
  const u32 base = shared.base;
  for_each_work<Work>(shared.work_pipeline, [&](const Work& work) {
    const Sequence& sequence = work.query.sequence;
    const CachedHead<u16, false> head(params.k, sequence.batch, work.kv_head);
    bool is_first = true;
    for_each_fed_tile(shared.feed_pipeline, [&](const KeyTile& keys) {
      const auto k = head.locator(keys);
      const Stage stage = shared.key_pipeline.next_empty();
      Body(base + kMap.k, ptx::thread_here()).start(0, k);
      Tail(base + kMap.k_tail, ptx::thread_here()).start(kBody.columns, k);
      publish_copies(stage);
      if (!is_first) return;
      is_first = false;
      const Stage queries = shared.query_pipeline.next_empty();
      const auto q = work.rows.locator(params.q.layout, sequence);
      Body(base + kMap.q, ptx::thread_here()).start(0, q);
      Tail(base + kMap.q_tail, ptx::thread_here()).start(kBody.columns, q);
      Body(base + kMap.dout, ptx::thread_here())
          .start(0, work.rows.locator(params.dout.layout, sequence));
      publish_copies(queries);
    });
  });
}

/// Adds fragments whose rows are keys to their rows of a gradient.
///
/// L2 takes atomic sums fastest in whole lines. So lanes first trade registers, until eight of them
/// have 32 adjacent columns of one row, four each.
class Scatter {
 public:
  /// `row` is the warp's first.
  RAPT_INLINE Scatter(const KeyTile& keys, int row) {
    const int first = row + lane_row(ptx::lane_here()) / 2 * 2;
    // Rows without a key are zeros, which any row can take.
#pragma unroll
    for (int i = 0; i < 4; ++i)
      keys_[i] = keys.places[min(first + i / 2 * 8 + i % 2, keys.header.rows - 1)].row;
  }

  /// The gradient's rows start at `origin`, and are `stride` apart.
  template <int kCount>
  RAPT_INLINE void add(float (&terms)[kCount], float* origin, u32 stride) const {
    const int lane = ptx::lane_here();
    // Register i is now in row i / 2 % 2 * 8, and column i / 4 * 8 + i % 2, beyond the lane's.
    trade<1, 4>(terms, lane);
    trade<4, 8>(terms, lane);
    float fours[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) fours[i] = terms[(i & ~6) | (i & 2) * 2 | (i & 4) / 2];
    origin += lane / 4 % 2 * 16 + lane % 2 * 8 + lane / 2 % 2 * 4;
    add_atomically<4>(fours, true, [&](u32 i) {
      const u32 key = (i & 4) == 0 ? ((i & 8) == 0 ? keys_[0] : keys_[1])
                                   : ((i & 8) == 0 ? keys_[2] : keys_[3]);
      return origin + u64{key} * stride + i / 16 * 32;
    });
  }

 private:
  /// Swaps the meanings of a bit of the lane and a bit of the register's number.
  template <int kLaneBit, int kRegisterBit, int kCount>
  static RAPT_INLINE void trade(float (&terms)[kCount], int lane) {
    const bool is_set = (lane & kLaneBit) != 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((i & kRegisterBit) != 0) continue;
      float& low = terms[i];
      float& high = terms[i + kRegisterBit];
      const float other = ptx::shfl_xor(is_set ? low : high, kLaneBit);
      low = is_set ? other : low;
      high = is_set ? high : other;
    }
  }

  u32 keys_[4];
};

/// `kWhich` is 0 for the consumer that makes P, and 1 for the one that makes dS.
template <int kWhich>
class Consumer {
 public:
  RAPT_INLINE Consumer(const BackwardParams& params, int warp)
      : params_(params), row_(warp * kWarpRows) {}

  RAPT_INLINE void run() {
    for_each_work<Work>(shared_.work_pipeline, [&](const Work& work) {
      float dq[kHalf / 2] = {};
      float dq_tail[kTailHalf / 2] = {};
      const RowGradient rows[2] = {own_row(work, 0), own_row(work, 1)};
      const Stage queries = shared_.query_pipeline.next_full();
      bool bad = false;
      for_each_fed_tile(shared_.feed_pipeline, [&](const KeyTile& keys) {
        const Stage stage = shared_.key_pipeline.next_full();
        ptx::fence_proxy_async();  // What cp.async wrote, wgmma sees only after this.
        if constexpr (kWhich == 0) {
          make_probabilities(rows, keys);
        } else {
          make_score_gradients(rows);
        }
        ptx::bar_sync(kGradientsReady, kBothThreads);
        add_to_dq(dq, dq_tail);
        stage.release();
        bad = (keys.header.flags & kBadEntry) != 0;
        if (ptx::any(keys.header.rows > 0)) add_to_keys(work, Scatter(keys, row_));
      });
      queries.release();
      write_dq(work, dq, kWhich * kHalf, bad);
      if constexpr (kHasTail) write_dq(work, dq_tail, kBody.columns + kWhich * kTailHalf, bad);
    });
  }

 private:
  using Scores = float[kKeys / 2];
  static constexpr int kBothThreads = 2 * ptx::kWarpgroupThreads;
  // Named barriers.
  static constexpr int kPreviousDone = 1;  ///< P and dS may be overwritten, and S has been issued.
  static constexpr int kProbabilitiesReady = 2;
  static constexpr int kGradientsReady = 3;

  /// A row without a head gets probabilities of 0.
  [[nodiscard]] RAPT_INLINE RowGradient own_row(const Work& work, int half) const {
    const Rows own = work.rows.from(row_ + lane_row(ptx::lane_here()) + 8 * half);
    const RowGradient row = row_gradient(params_.sums, work.query.sequence,
                                         own.exists() ? own.head : work.rows.head, own.query);
    return own.exists() ? row : RowGradient{{0, kInfinity}, 0};
  }

  template <TileShape kShape, Over kOver>
  [[nodiscard]] RAPT_INLINE auto operand(u32 offset, int column = 0) const {
    return Operand<kShape, kOver>(shared_.base + offset, 0, column);
  }

  RAPT_INLINE void issue_scores(Scores& scores, u32 rows) const {
    ptx::wgmma_fence();
    gemm<kType, kBody.columns>(scores, operand<kBody, Over::columns>(rows),
                               operand<kBody, Over::columns>(kMap.k), false);
  }

  RAPT_INLINE void make_probabilities(const RowGradient (&rows)[2], const KeyTile& keys) const {
    Scores scores = {};
    issue_scores(scores, kMap.q);
    gemm<kType, kTail.columns>(scores, operand<kTail, Over::columns>(kMap.q_tail),
                               operand<kTail, Over::columns>(kMap.k_tail), true);
    ptx::wgmma_commit();
    ptx::bar_sync(kPreviousDone, kBothThreads);
    ptx::wgmma_wait<0>();
    ptx::pin(scores);
    if constexpr (kConfig.scores.scaled) {
#pragma unroll
      for (float& score : scores) score *= params_.scores.rule.scale;
    }
    if (ptx::any(keys.header.rows < kKeys)) keep_columns(scores, {0, keys.header.rows});
    to_probabilities(scores, {rows[0].stats, rows[1].stats}, params_.scores.scale_log2);
    write_scaled<kType, kScoreTile>(scores, 1, shared_.base + kMap.probabilities, row_);
    ptx::fence_proxy_async();
    ptx::bar_arrive(kProbabilitiesReady, kBothThreads);
  }

  /// dS includes the scale, so that its products can be summed with those of P.
  RAPT_INLINE void make_score_gradients(const RowGradient (&rows)[2]) const {
    Scores dp = {};
    ptx::bar_sync(kPreviousDone, kBothThreads);
    issue_scores(dp, kMap.dout);
    ptx::wgmma_commit();
    ptx::bar_sync(kProbabilitiesReady, kBothThreads);
    u32 probabilities[kKeys / 4];
    read_packed<kScoreTile>(probabilities, shared_.base + kMap.probabilities, row_);
    ptx::wgmma_wait<0>();
    ptx::pin(dp);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i)
      dp[i] = (dp[i] - rows[half_of(i)].delta) * ptx::unpack<kType>(probabilities[i / 2], i % 2);
    write_scaled<kType, kScoreTile>(dp, params_.scores.rule.scale, shared_.base + kMap.ds, row_);
    ptx::fence_proxy_async();
  }

  RAPT_INLINE void add_to_dq(float (&dq)[kHalf / 2], float (&dq_tail)[kTailHalf / 2]) const {
    const auto ds = operand<kScoreTile, Over::columns>(kMap.ds);
    ptx::pin(dq);
    if constexpr (kHasTail) ptx::pin(dq_tail);
    ptx::wgmma_fence();
    gemm<kType, kKeys>(dq, ds, operand<kBody, Over::rows>(kMap.k, kWhich * kHalf), true);
    if constexpr (kHasTail)
      gemm<kType, kKeys>(dq_tail, ds, operand<kTail, Over::rows>(kMap.k_tail, kWhich * kTailHalf),
                         true);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(dq);
    if constexpr (kHasTail) ptx::pin(dq_tail);
  }

  /// Adds `kColumns` columns from `column` on, which `issue(terms)` computes, to `sum`.
  template <int kColumns>
  RAPT_INLINE void add_columns(const Work& work, const Scatter& keys, const GradientSum& sum,
                               int column, auto issue) const {
    float terms[kColumns / 2] = {};
    ptx::wgmma_fence();
    issue(terms);
    ptx::wgmma_commit();
    const Strided& floats = sum.floats;
    float* const origin =
        floats.at<float>(floats.offset(work.query.sequence.batch, work.kv_head) + column);
    ptx::wgmma_wait<0>();
    ptx::pin(terms);
    if constexpr (kColumns > 32) {
      keys.add(columns_of<0, 32>(terms), origin, floats.row);
      keys.add(columns_of<32, 32>(terms), origin + 32, floats.row);
    } else {
      keys.add(terms, origin, floats.row);
    }
  }

  RAPT_INLINE void add_to_keys(const Work& work, const Scatter& keys) const {
    constexpr int kChunk = 64;  // As many columns as there are registers for.
    constexpr int kChunks = kHalf / kChunk;
    const auto product = [&](auto& terms, u32 scores, u32 rows, int column, bool add) {
      gemm<kType, kWarpgroupRows>(terms, operand<kScoreTile, Over::rows>(scores),
                                  operand<kBody, Over::rows>(rows, column), add);
    };
    if (params_.sums_key_gradients) {
#pragma unroll 1
      for (int column = kWhich * kHalf; column < (kWhich + 1) * kHalf; column += kChunk) {
        add_columns<kChunk>(work, keys, params_.dk, column, [&](auto& terms) {
          product(terms, kMap.ds, kMap.q, column, false);
          product(terms, kMap.probabilities, kMap.dout, column, true);
        });
      }
    } else {
#pragma unroll 1
      for (u32 step = 0; step < 2 * kChunks; ++step) {
        const bool of_dv = step >= kChunks;
        const int column = kWhich * kHalf + step % kChunks * kChunk;
        add_columns<kChunk>(work, keys, of_dv ? params_.dv : params_.dk, column, [&](auto& terms) {
          product(terms, of_dv ? kMap.probabilities : kMap.ds, of_dv ? kMap.dout : kMap.q, column,
                  false);
        });
      }
    }
    if constexpr (kHasTail) {
      constexpr int kColumn = kWhich * kTailHalf;
      add_columns<kTailHalf>(work, keys, params_.dk, kBody.columns + kColumn, [&](auto& terms) {
        gemm<kType, kWarpgroupRows>(terms, operand<kScoreTile, Over::rows>(kMap.ds),
                                    operand<kTail, Over::rows>(kMap.q_tail, kColumn), false);
      });
    }
  }

  template <int kCount>
  RAPT_INLINE void write_dq(const Work& work, const float (&dq)[kCount], int column,
                            bool bad) const {
    const Strided& to = params_.sums.dq_out;
    const Sequence& sequence = work.query.sequence;
    const Rows own = work.rows.from(row_);
    const i64 first = to.offset(sequence.batch, own.head, sequence.q_start + own.query) + column;
    store_fragment<kType>({to.at<char>(2 * first), 2 * to.head, own.count(), 4 * kCount},
                          Unstaged{}, dq, bad ? kNan : 1);
  }

  const BackwardParams& params_;
  int row_;  ///< The warp's first.
  Shared shared_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(BackwardConfig::threads(), 1)
    rapt_latent_backward(const __grid_constant__ BackwardParams params) {
  run_roles<BackwardConfig::groups>(
      [] {
        constexpr int kConsumerWarps = BackwardConfig::groups.consumer_warps();
        const Shared shared;
        shared.work_pipeline.initialise(1, kLoaderWarps + kConsumerWarps);
        shared.feed_pipeline.initialise(1, kLoaderWarps + kConsumerWarps);
        shared.query_pipeline.initialise(kLoaderWarps, kConsumerWarps);
        shared.key_pipeline.initialise(kLoaderWarps, kConsumerWarps);
      },
      [&](int warp) { warp < kLoaderWarps ? load(params) : schedule(params); },
      [&](int warp) {
        if (warp < 4) return Consumer<0>(params, warp).run();
        Consumer<1>(params, warp % 4).run();
      });
}

}  // namespace rapt::cuda::hopper::latent
