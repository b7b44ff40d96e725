// Attention on Hopper for the widest heads, up to 512: the output, or one of dQ, dK and dV.
//
// 64 rows of such a result fill half of a multiprocessor's registers, so a block makes just one
// result, for 64 rows. It owns those rows of one side, and streams the other side past them:
//
//   result   owns     streams   adds up
//   out      Q        K, V      P V
//   dQ       Q, dO    K, V      dS K
//   dK       K, V     Q, dO     dS' Q
//   dV       K        Q, dO     P' dO
//
// Nothing is summed across blocks, so there are no atomics, and the bits always repeat.
// This file has what the four have in common, and wide_results.cuh the rest.
//
// Roles. One producer warp loads by TMA. Two consumer warpgroups each take half of the columns of
// every tile. Each so gets half of the sum for every score; they swap these through the streamed
// tile that the step no longer needs, and then both have all the scores for their half of the
// result.

#include "cuda/families/wide/results.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/walk.cuh"

namespace rapt::cuda::hopper {
namespace {

using Result = WideConfig::Result;
constexpr auto kConfig = RAPT_CONFIG(WideConfig);
constexpr auto kMap = kConfig.shared_map();
constexpr ScoreOptions kScores = kConfig.scores;
constexpr Scalar kType = kScores.type;
constexpr int kRows = kConfig.step_rows;
constexpr bool kOwnsKeys = kConfig.owns_keys();
constexpr bool kNeedsDp = kConfig.needs_dp();
constexpr TileShape kOwnFirst = WideConfig::half(kWarpgroupRows, kConfig.head_dim);
constexpr TileShape kOwnSecond = WideConfig::half(kWarpgroupRows, kConfig.value_dim);
constexpr TileShape kFirst = WideConfig::half(kRows, kConfig.head_dim);
constexpr TileShape kSecond = WideConfig::half(kRows, kConfig.value_dim);
constexpr TileShape kSummed = kNeedsDp ? kFirst : kSecond;
using Fragment = float[kRows / 2];
using Rules = WideStep<kConfig>::Rules;
using Params = WideResult<kConfig>::Params;

struct Shared {
  u32 base = ptx::dynamic_shared();
  Pipeline<WideConfig::kWorkStages, kWorkTileBytes> work_pipeline{base + kMap.work_pipeline};
  Pipeline<1> own_pipeline{base + kMap.own_pipeline};
  Pipeline<kConfig.first_stages, kIterationBytes> first_pipeline{base + kMap.first_pipeline};
  Pipeline<kConfig.second_stages> second_pipeline{base + kMap.second_pipeline};

  RAPT_INLINE u32 own_first(int half) const {
    return base + kMap.own_first + half * kOwnFirst.bytes();
  }
  RAPT_INLINE u32 own_second(int half) const {
    return base + kMap.own_second + half * kOwnSecond.bytes();
  }
  RAPT_INLINE u32 first(Stage stage, int half) const {
    return base + kMap.first + (2 * stage.index + half) * kConfig.first_bytes();
  }
  RAPT_INLINE u32 second(Stage stage, int half) const {
    return base + kMap.second + (2 * stage.index + half) * kConfig.second_bytes();
  }
  RAPT_INLINE u32 record(Stage stage) const {
    return base + kMap.records + stage.index * sizeof(LseDeltaTile);
  }
};

template <TileShape kShape>
RAPT_INLINE void load_halves(const MappedRows& rows, int row, u32 left, u32 right, u32 barrier) {
  rows.load<kShape>(left, row, barrier);
  rows.load<kShape>(right, row, barrier, kShape.columns);
}

/// A template, since only backward's parameters have dO.
template <class Params>
RAPT_INLINE void load_item(const Params& params, Shared& shared, const Stage& work_stage) {
  const WorkTile& work_tile = work_stage.message<WorkTileMessage>().work_tile;
  const Sequence& sequence = work_tile.sequence;
  const Strided& cells = params.scores.mask_cells;
  auto walk = [&] {
    if constexpr (kOwnsKeys) {
      return TileIterator<QueryTiles<kScores.mask, kRows, kWarpgroupRows>>(cells, work_tile,
                                                                           params.sums);
    } else {
      return TileIterator<KeyTiles<kScores.mask, kWarpgroupRows, kRows>>(cells, work_tile);
    }
  }();
  const int steps = walk.steps();
  publish_work_tile(work_stage, steps);
  if (steps == 0) return;

  // Q or dO for a query head, and K or V for this item's key head.
  const auto queries = [&](bool second, int head) {
    if constexpr (kConfig.result != Result::out) {
      if (second) return query_rows(params.dout, sequence, head);
    }
    return query_rows(params.q, sequence, head);
  };
  const auto keys = [&](bool second) {
    const u32 kv_head =
        kOwnsKeys ? work_tile.head : static_cast<u32>(work_tile.head) / params.group;
    return second ? key_rows(params.v, sequence, kv_head) : key_rows(params.k, sequence, kv_head);
  };

  const Stage own = shared.own_pipeline.next_empty();
  in_one_lane([&] {
    const int row = work_tile.tile * kWarpgroupRows;
    ptx::mbarrier_arrive_expect_tx(own.full(),
                                   2 * (kOwnFirst.bytes() + (kNeedsDp ? kOwnSecond.bytes() : 0)));
    load_halves<kOwnFirst>(kOwnsKeys ? keys(false) : queries(false, work_tile.head), row,
                           shared.own_first(0), shared.own_first(1), own.full());
    if constexpr (kNeedsDp) {
      load_halves<kOwnSecond>(kOwnsKeys ? keys(true) : queries(true, work_tile.head), row,
                              shared.own_second(0), shared.own_second(1), own.full());
    }
  });

#pragma unroll 1
  for (Iteration step = walk.next(); step.flags != 0; step = walk.next()) {
    const Stage first = shared.first_pipeline.next_empty();
    in_one_lane([&] {
      first.message<Iteration>() = step;
      ptx::mbarrier_arrive_expect_tx(first.full(),
                                     2 * kFirst.bytes() + (kOwnsKeys ? sizeof(LseDeltaTile) : 0));
      load_halves<kFirst>(kOwnsKeys ? queries(false, step.head) : keys(false), step.tile * kRows,
                          shared.first(first, 0), shared.first(first, 1), first.full());
      if constexpr (kOwnsKeys) {
        ptx::cp_async_bulk(shared.record(first), params.sums.records + walk.number(step),
                           sizeof(LseDeltaTile), first.full());
      }
    });
    const Stage second = shared.second_pipeline.next_empty();
    in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(second.full(), 2 * kSecond.bytes());
      load_halves<kSecond>(kOwnsKeys ? queries(true, step.head) : keys(true), step.tile * kRows,
                           shared.second(second, 0), shared.second(second, 1), second.full());
    });
  }
}

class Consumer {
 public:
  /// `warp` counts from the first consumer warp.
  RAPT_INLINE Consumer(const Params& params, int warp)
      : params_(params), warp_(warp), dropout_key_(load_dropout_key<kScores>(params.scores)) {}

  RAPT_INLINE void run() {
    for_each_work_tile(shared_.work_pipeline, [&](const WorkTile& work_tile, int steps) {
      Sums sums = {};
      WideResult<kConfig> result{{params_, work_tile}};
      if (steps > 0) {
        const auto weigh = result.weigher(first_row(work_tile));
        const Stage own = shared_.own_pipeline.next_full();
#pragma unroll 1
        for (int left = steps; left > 0; --left) run_step(work_tile, own, left == 1, weigh, sums);
      }
      const Range columns = tile_range(half(), kSummed.columns)
                                .intersect({0, kNeedsDp ? kConfig.head_dim : kConfig.value_dim});
      result.write(first_row(work_tile), columns, sums);
    });
  }

 private:
  using Sums = float[kSummed.columns / 2];

  template <class Weigh>
  RAPT_INLINE void run_step(const WorkTile& work_tile, const Stage& own, bool last,
                            const Weigh& weigh, Sums& sums) {
    Fragment scores = {};
    Fragment dp = {};
    const Stage first = shared_.first_pipeline.next_full();
    const Stage second = shared_.second_pipeline.next();
    ptx::wgmma_fence();
    gemm<kType, kFirst.columns>(
        scores, Operand<kOwnFirst, Over::columns>(shared_.own_first(half())),
        Operand<kFirst, Over::columns>(shared_.first(first, half())), false);
    ptx::wgmma_commit();
    if constexpr (kNeedsDp) {
      second.wait_until_full();
      ptx::wgmma_fence();
      gemm<kType, kSecond.columns>(
          dp, Operand<kOwnSecond, Over::columns>(shared_.own_second(half())),
          Operand<kSecond, Over::columns>(shared_.second(second, half())), false);
      ptx::wgmma_commit();
    }
    const Iteration step = first.message<Iteration>();
    const Rules rules(params_.scores, work_tile.sequence, step.head, first_row(work_tile),
                      step.tile * kRows, ptx::uniform(step.flags), dropout_key_);
    ptx::wgmma_wait<0>();
    ptx::pin(scores);
    if constexpr (kNeedsDp) ptx::pin(dp);
    own.release(last);

    const Stage spent = kNeedsDp ? second : first;
    swap_halves(scores, dp, [&](int half) {
      return kNeedsDp ? shared_.second(spent, half) : shared_.first(spent, half);
    });
    constexpr bool kHoldsRecord = kConfig.result == Result::dv;
    if constexpr (!kHoldsRecord) spent.release();
    PackedFragment<kRows> weights;
    const auto& record = ptx::shared_object<const LseDeltaTile>(shared_.record(first));
    weigh({rules, scores, dp, record, first.message<Iteration>().tile}, sums, weights.pairs);
    if constexpr (kHoldsRecord) spent.release();

    if constexpr (!kNeedsDp) second.wait_until_full();
    ptx::pin(sums);
    ptx::pin(weights.pairs);
    ptx::wgmma_fence();
    const u32 summed = kNeedsDp ? shared_.first(first, half()) : shared_.second(second, half());
    gemm<kType, kRows>(sums, weights, Operand<kSummed, Over::rows>(summed), true);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    (kNeedsDp ? first : second).release();
  }

  /// Adds the other consumer's partial sums to this one's. Both end with the same bits.
  template <class BufferOf>
  RAPT_INLINE void swap_halves(Fragment& scores, Fragment& dp, BufferOf buffer_of) const {
    constexpr int kThreads = ptx::kWarpgroupThreads;
    constexpr int kBothBarrier = 1;
    constexpr int kCount = kRows / 2;
    const auto value = [&](int i) -> float& { return i < kCount ? scores[i] : dp[i - kCount]; };
    const auto address = [&](int half, int i) {
      return buffer_of(half) + threadIdx.x % kThreads * 16 + i * 4 * kThreads;
    };
    ptx::bar_sync(kBothBarrier + 1 + half(), kThreads);  // All four warps have read the tile.
#pragma unroll
    for (int i = 0; i < (kNeedsDp ? 2 : 1) * kCount; i += 4) {
      ptx::st_shared_v4(address(half(), i), ptx::words_from(&value(i)));
    }
    ptx::fence_proxy_async();  // TMA writes here next.
    ptx::bar_sync(kBothBarrier, 2 * kThreads);
#pragma unroll
    for (int i = 0; i < (kNeedsDp ? 2 : 1) * kCount; i += 4) {
      const ptx::Words other = ptx::ld_shared_v4(address(1 - half(), i));
#pragma unroll
      for (int j = 0; j < 4; ++j) value(i + j) += __uint_as_float(other.word[j]);
    }
  }

  [[nodiscard]] RAPT_INLINE int half() const { return warp_ / 4; }
  [[nodiscard]] RAPT_INLINE int first_row(const WorkTile& work_tile) const {
    return work_tile.tile * kWarpgroupRows + warp_ % 4 * kWarpRows;
  }

  const Params& params_;
  int warp_;
  u64 dropout_key_;
  Shared shared_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(WideConfig::threads(), 1)
    rapt_hopper_wide(const __grid_constant__ Params params) {
  run_roles<WideConfig::groups>(
      [&] {
        constexpr int kReaders = WideConfig::groups.consumer_warps();
        const Shared shared;
        shared.work_pipeline.initialise(1, kReaders);
        shared.own_pipeline.initialise(1, kReaders);
        shared.first_pipeline.initialise(1, kReaders);
        shared.second_pipeline.initialise(1, kReaders);
      },
      [&](int warp) {
        if (warp > 0) return;
        Shared shared;
        publish_work_tiles(shared.work_pipeline, params.schedule, kOwnsKeys,
                           [&](const Stage& stage) { load_item(params, shared, stage); });
      },
      [&](int warp) { Consumer(params, warp).run(); });
}

}  // namespace rapt::cuda::hopper
