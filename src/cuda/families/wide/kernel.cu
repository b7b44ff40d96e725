// Attention backward on Hopper for heads of up to 576 and values of up to 512, where the pass in
// chunks.hpp cannot be used. FlashAttention's Q and K stop at 256.
//
// 64 rows of a result take half of an SM's registers, so a launch computes just one result, and a
// work tile has 64 rows. Their operands stay resident in shared memory while the others stream by:
//
//   result   resident   streamed   accumulates
//   dQ       Q, dO      K, V       dS K
//   dK       K, V       Q, dO      dS^T Q
//   dV       K          Q, dO      P^T dO
//
// Nothing is summed across CTAs, so there are no atomics, and results are deterministic.
//
// One producer warp loads by TMA, into a pipeline for the resident tiles and one for each streamed
// operand. Two consumer warpgroups each take half of the columns of every tile, so each gets a
// partial sum of S and dP. They exchange these through shared memory, between named barriers, and
// then both have all the scores for their half of the result.

#include "cuda/families/wide/config.hpp"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/score_gradient.cuh"
#include "cuda/kernels/tiles/tile_iterator.cuh"
#include "cuda/kernels/tiles/write_gradients.cuh"

namespace rapt::cuda::hopper {
namespace {

using Result = WideConfig::Result;
constexpr auto kConfig = RAPT_CONFIG(WideConfig);
constexpr auto kMap = kConfig.shared_map();
constexpr Result kResult = kConfig.result;
constexpr ScoreOptions kScores = kConfig.scores;
constexpr Scalar kType = kScores.type;
constexpr int kRows = kConfig.stream_rows;
constexpr bool kOwnsKeys = kConfig.owns_keys();
constexpr bool kNeedsDp = kConfig.needs_dp();
constexpr TileShape kResidentQk = WideConfig::half(kWarpgroupRows, kConfig.head_dim);
constexpr TileShape kResidentDov = WideConfig::half(kWarpgroupRows, kConfig.value_dim);
constexpr TileShape kQk = WideConfig::half(kRows, kConfig.head_dim);
constexpr TileShape kDov = WideConfig::half(kRows, kConfig.value_dim);
constexpr TileShape kLastOperand = kNeedsDp ? kQk : kDov;
using Fragment = float[kRows / 2];
using Accumulator = float[kLastOperand.columns / 2];
using Rules = ScoreRules<kScores, kRows, kOwnsKeys>;

struct Shared {
  u32 base = ptx::dynamic_shared();
  Pipeline<WideConfig::kWorkStages, kWorkTileBytes> work_pipeline{base + kMap.work_pipeline};
  Pipeline<1> resident_pipeline{base + kMap.resident_pipeline};
  Pipeline<kConfig.qk_stages, kIterationBytes> qk_pipeline{base + kMap.qk_pipeline};
  Pipeline<kConfig.dov_stages> dov_pipeline{base + kMap.dov_pipeline};

  Buffers<kMap.qk, kConfig.qk_bytes(), 2> qk{base};
  Buffers<kMap.dov, kConfig.dov_bytes(), 2> dov{base};
  Buffers<kMap.lse_delta, sizeof(LseDeltaTile)> lse_delta{base};

  RAPT_INLINE u32 resident_qk(int half) const {
    return base + kMap.resident_qk + half * kResidentQk.bytes();
  }
  RAPT_INLINE u32 resident_dov(int half) const {
    return base + kMap.resident_dov + half * kResidentDov.bytes();
  }
};

template <TileShape kShape>
RAPT_INLINE void load_halves(const MappedRows& rows, int row, u32 left, u32 right, u32 barrier) {
  rows.load<kShape>(left, row, barrier);
  rows.load<kShape>(right, row, barrier, kShape.columns);
}

/// It is a template, since only one kind of iterator has `number`.
RAPT_INLINE void load_work_tile(const auto& params, Shared& shared, const Stage& work_stage) {
  const WorkTile& work_tile = work_stage.message<WorkTileMessage>().work_tile;
  const Sequence& sequence = work_tile.sequence;
  auto tiles = [&] {
    if constexpr (kOwnsKeys) {
      return TileIterator<QueryTiles<kScores, kRows, kWarpgroupRows>>(params.scores, work_tile,
                                                                      params.sums);
    } else {
      return TileIterator<KeyTiles<kScores, kWarpgroupRows, kRows>>(params.scores, work_tile);
    }
  }();
  const int iterations = tiles.iterations();
  publish_work_tile(work_stage, iterations);
  if (iterations == 0) return;

  // Q or dO for a query head, and K or V for this work tile's KV head.
  const auto queries = [&](bool is_dout, int head) {
    return query_rows(is_dout ? params.dout : params.q, sequence, head);
  };
  const auto keys = [&](bool is_v) {
    const u32 kv_head =
        kOwnsKeys ? work_tile.head : static_cast<u32>(work_tile.head) / params.group;
    return is_v ? key_rows(params.v, sequence, kv_head) : key_rows(params.k, sequence, kv_head);
  };

  const Stage resident = shared.resident_pipeline.next_empty();
  in_one_lane([&] {
    const int row = work_tile.tile * kWarpgroupRows;
    ptx::mbarrier_arrive_expect_tx(
        resident.full(), 2 * (kResidentQk.bytes() + (kNeedsDp ? kResidentDov.bytes() : 0)));
    load_halves<kResidentQk>(kOwnsKeys ? keys(false) : queries(false, work_tile.head), row,
                             shared.resident_qk(0), shared.resident_qk(1), resident.full());
    if constexpr (kNeedsDp) {
      load_halves<kResidentDov>(kOwnsKeys ? keys(true) : queries(true, work_tile.head), row,
                                shared.resident_dov(0), shared.resident_dov(1), resident.full());
    }
  });

#pragma unroll 1
  for (Iteration iteration = tiles.next(); iteration.flags != 0; iteration = tiles.next()) {
    const Stage qk = shared.qk_pipeline.next_empty();
    in_one_lane([&] {
      qk.message<Iteration>() = iteration;
      ptx::mbarrier_arrive_expect_tx(qk.full(),
                                     2 * kQk.bytes() + (kOwnsKeys ? sizeof(LseDeltaTile) : 0));
      load_halves<kQk>(kOwnsKeys ? queries(false, iteration.head) : keys(false),
                       iteration.tile * kRows, shared.qk(qk, 0), shared.qk(qk, 1), qk.full());
      if constexpr (kOwnsKeys) {
        ptx::cp_async_bulk(shared.lse_delta(qk), params.sums.lse_delta + tiles.number(iteration),
                           sizeof(LseDeltaTile), qk.full());
      }
    });
    const Stage dov = shared.dov_pipeline.next_empty();
    in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(dov.full(), 2 * kDov.bytes());
      load_halves<kDov>(kOwnsKeys ? queries(true, iteration.head) : keys(true),
                        iteration.tile * kRows, shared.dov(dov, 0), shared.dov(dov, 1), dov.full());
    });
  }
}

/// For dQ, loads the LSE and delta of the resident queries.
RAPT_INLINE auto load_lse_delta(const BackwardParams& params, const WorkTile& work_tile, int row) {
  if constexpr (kResult == Result::dq) {
    return QueryPair(params.sums, work_tile.sequence, work_tile.head, row);
  } else {
    return nullptr;
  }
}

class Consumer {
 public:
  /// `warp` counts from the first consumer warp.
  RAPT_INLINE Consumer(const BackwardParams& params, int warp)
      : params_(params), warp_(warp), dropout_key_(load_dropout_key<kScores>(params.scores)) {}

  RAPT_INLINE void run() {
    for_each_work_tile(shared_.work_pipeline, [&](const WorkTile& work_tile, int iterations) {
      Accumulator acc = {};
      if (iterations > 0) {
        const auto queries = load_lse_delta(params_, work_tile, first_row(work_tile));
        const Stage resident = shared_.resident_pipeline.next_full();
#pragma unroll 1
        for (int left = iterations; left > 0; --left) {
          run_iteration(work_tile, queries, resident, left == 1, acc);
        }
      }
      epilogue(work_tile, acc);
    });
  }

 private:
  RAPT_INLINE void run_iteration(const WorkTile& work_tile, const auto& queries,
                                 const Stage& resident, bool last, Accumulator& acc) {
    Fragment scores = {};
    Fragment dp = {};
    const Stage qk = shared_.qk_pipeline.next_full();
    const Stage dov = shared_.dov_pipeline.next();
    ptx::wgmma_fence();
    gemm<kType, kQk.columns>(scores,
                             Operand<kResidentQk, Over::columns>(shared_.resident_qk(half())),
                             Operand<kQk, Over::columns>(shared_.qk(qk, half())), false);
    ptx::wgmma_commit();
    if constexpr (kNeedsDp) {
      dov.wait_until_full();
      ptx::wgmma_fence();
      gemm<kType, kDov.columns>(dp,
                                Operand<kResidentDov, Over::columns>(shared_.resident_dov(half())),
                                Operand<kDov, Over::columns>(shared_.dov(dov, half())), false);
      ptx::wgmma_commit();
    }
    const Iteration iteration = qk.message<Iteration>();
    const Rules rules(params_.scores, work_tile.sequence, iteration.head, first_row(work_tile),
                      iteration.tile * kRows, ptx::uniform(iteration.flags), dropout_key_);
    ptx::wgmma_wait<0>();
    ptx::pin(scores);
    if constexpr (kNeedsDp) ptx::pin(dp);
    resident.release(last);

    const Stage spent = kNeedsDp ? dov : qk;
    exchange_halves(scores, dp, [&](int half) {
      return kNeedsDp ? shared_.dov(spent, half) : shared_.qk(spent, half);
    });
    constexpr bool kReadsLse = kResult == Result::dv;  // It lies in the stage that is spent.
    if constexpr (!kReadsLse) spent.release();
    PackedFragment<kRows> p_or_ds;
    elementwise(rules, queries, qk, scores, dp, p_or_ds.pairs);
    if constexpr (kReadsLse) spent.release();

    if constexpr (!kNeedsDp) dov.wait_until_full();
    ptx::pin(acc);
    ptx::pin(p_or_ds.pairs);
    ptx::wgmma_fence();
    const u32 last_operand = kNeedsDp ? shared_.qk(qk, half()) : shared_.dov(dov, half());
    accumulate(acc, p_or_ds, last_operand);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(acc);
    (kNeedsDp ? qk : dov).release();
  }

  /// Issues the last GEMM. A wgmma has at most 256 columns, so a wider half takes two.
  template <int kColumn = 0, int kCount>
  static RAPT_INLINE void accumulate(float (&acc)[kCount], const PackedFragment<kRows>& p_or_ds,
                                     u32 tile) {
    constexpr int kFirst = 128;
    if constexpr (kCount <= 128) {
      gemm<kType, kRows>(acc, p_or_ds, Operand<kLastOperand, Over::rows>(tile, 0, kColumn), true);
    } else {
      accumulate(columns_of<0, kFirst>(acc), p_or_ds, tile);
      accumulate<kFirst>(columns_of<kFirst, 2 * kCount - kFirst>(acc), p_or_ds, tile);
    }
  }

  /// Turns S and dP into the packed P or dS that the last GEMM takes.
  RAPT_INLINE void elementwise(const auto& rules, const auto& queries, const Stage& qk,
                               Fragment& scores, Fragment& dp, u32 (&packed)[kRows / 4]) const {
    const float scale_log2 = params_.scores.scale_log2;
    if constexpr (kResult == Result::dq) {
      queries.gradients(rules, scores, dp, scale_log2);
      pack_fragment<kType>(dp, packed);
    } else {
      const auto& lse_delta = ptx::shared_object<const LseDeltaTile>(shared_.lse_delta(qk));
      const int query = qk.message<Iteration>().tile * kRows % LseDeltaTile::kQueries;
      const ScoreGradient<kScores, kRows> gradient(rules, lse_delta,
                                                   ptx::any(lse_delta.summary.shifted != 0), query);
      if constexpr (kResult == Result::dk) {
        gradient.probabilities(scores, dp, {}, scale_log2, [] {});
        gradient.gradients(scores, dp);
        pack_fragment<kType>(dp, packed);
      } else {
        gradient.probabilities(scores, {}, scale_log2);
        gradient.pack_kept(scores, packed);
      }
    }
  }

  /// Adds the other consumer's partial S and dP to this one's. Both end with the same bits.
  template <class BufferOf>
  RAPT_INLINE void exchange_halves(Fragment& scores, Fragment& dp, BufferOf buffer_of) const {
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

  RAPT_INLINE void epilogue(const WorkTile& work_tile, Accumulator& acc) const {
    const Range columns = tile_range(half(), kLastOperand.columns)
                              .intersect({0, kNeedsDp ? kConfig.head_dim : kConfig.value_dim});
    const int row = first_row(work_tile);
    if constexpr (kResult == Result::dq) {
      write_dq<kType>(params_.sums, params_.scores, work_tile.sequence, work_tile.head, row,
                      columns, acc, Unstaged{});
    } else {
      write_dkv<kType, kResult == Result::dk>(params_.sums, params_.scores, work_tile, row, columns,
                                              acc, Unstaged{});
    }
  }

  [[nodiscard]] RAPT_INLINE int half() const { return warp_ / 4; }
  [[nodiscard]] RAPT_INLINE int first_row(const WorkTile& work_tile) const {
    return work_tile.tile * kWarpgroupRows + warp_ % 4 * kWarpRows;
  }

  const BackwardParams& params_;
  int warp_;
  u64 dropout_key_;
  Shared shared_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(WideConfig::threads(), 1)
    rapt_hopper_wide(const __grid_constant__ BackwardParams params) {
  run_roles<WideConfig::groups>(
      [&] {
        constexpr int kReaders = WideConfig::groups.consumer_warps();
        const Shared shared;
        shared.work_pipeline.initialise(1, kReaders);
        shared.resident_pipeline.initialise(1, kReaders);
        shared.qk_pipeline.initialise(1, kReaders);
        shared.dov_pipeline.initialise(1, kReaders);
      },
      [&](int warp) {
        if (warp > 0) return;
        Shared shared;
        publish_work_tiles(shared.work_pipeline, params.schedule, kOwnsKeys,
                           [&](const Stage& stage) { load_work_tile(params, shared, stage); });
      },
      [&](int warp) { Consumer(params, warp).run(); });
}

}  // namespace rapt::cuda::hopper
