// The TMA pipelines of the kernels for short sequences on Hopper. The table of work tiles also has
// their TMA coordinates.
//
// There is no producer warp. Q, dO, K, V and a tiled bias each have a pipeline, which one computing
// warp fills. A stage has a full barrier but no empty barrier: the kernels synchronise the CTA in
// every iteration anyway, and then refill the stages that they are done with.
#pragma once

#include "cuda/families/short/work_table.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/scores.cuh"
#include "cuda/kernels/tiles/write_rows.cuh"

namespace rapt::cuda::short_keys {

using hopper::gemm;
using hopper::Operand;
using hopper::Over;
using Place = hopper::MappedRows::Place;

/// The TMA coordinates of a work tile's next tile of one tensor.
struct alignas(16) Transfer {
  Place place;
  int tiles;  ///< Still to be loaded.
};

struct ForwardWork : Work {
  Transfer transfers[kBias + 1];
  RowTargets targets;  ///< Of the sequence's first row.
};

struct BackwardWork : Work {
  Transfer transfers[kDv + 1];
};

/// Work tiles and iterations are each numbered from 0, in the order in which the CTA does them.
template <auto kConfig, class Params, class Work>
class Loader : public WorkTable<kConfig, Params, Work, Loader<kConfig, Params, Work>> {
  using Table = WorkTable<kConfig, Params, Work, Loader>;
  using Table::base_;
  using Table::params_;
  using Table::warp_;
  friend Table;

 public:
  using Table::work_at;

  /// The whole CTA calls it. It starts the first loads.
  explicit RAPT_INLINE Loader(const Params& params) : Table(params) {
    if (threadIdx.x == ptx::kWarpThreads) {
      for (u32 stage = 0; stage < kQStages; ++stage) {
        ptx::mbarrier_init(full<kQ>(stage), kConfig.kBackward ? 2 : 1);
      }
      for (u32 i = 0; i <= kKStages + kVStages; ++i) ptx::mbarrier_init(barrier(i), 1);
      ptx::fence_proxy_async();
      ptx::prefetch_tensormap(params.q.map);
      ptx::prefetch_tensormap(params.k.map);
      ptx::prefetch_tensormap(params.v.map);
      if constexpr (kConfig.kBackward) ptx::prefetch_tensormap(params.dout.map);
    }
    if constexpr (kConfig.varlen) {
      ptx::follow_previous_kernel();
    } else if (params.scores.sinks.present) {
      ptx::wait_for_previous_kernel();  // Without sinks, a look-up reads no global memory.
    }
    Table::fill_table();

    if (blockIdx.x < params.prefetching_blocks) {
      // The previous kernel may still be writing these. A prefetch is safe, since writes go to L2.
      prefetch<kQ>(params.q);
      prefetch<kK>(params.k);
      prefetch<kV>(params.v);
      if constexpr (kConfig.kBackward) prefetch<kDout>(params.dout);
    }
    ptx::wait_for_previous_kernel();
    // Fills each pipeline, as if it had just consumed the stages before number 0.
#pragma unroll 1
    for (int old = -kMaxStages; old < 0; ++old) {
      if (old >= -kQStages && old < -kConfig.q_refill_lag()) refill_q(old);
      if (old >= -kKStages) refill<kK>(old);
      if (old >= -kVStages) refill<kV>(old);
    }
    refill_bias();
    ptx::launch_dependents();
  }

  /// Whether this warp issues the TMA for `tensor`. The last warps take one each, since they are
  /// the first to run out of queries. dK and dV go with K and V, and the bias with V.
  [[nodiscard]] RAPT_INLINE bool issues(Tensor tensor) const {
    return warp_ == 4 * kConfig.warpgroups - 1 - (tensor > kV ? tensor - 1 : tensor);
  }

  /// The tile of a work tile (K, V) or of an iteration (Q, dO), in shared memory.
  template <Tensor kTensor>
  [[nodiscard]] RAPT_INLINE u32 tile(u32 number) const {
    constexpr Pipeline kPipeline = pipeline_of(kTensor);
    return base_ + kPipeline.offset + number % kPipeline.stages * kPipeline.tile.bytes();
  }
  template <Tensor kTensor, Over kOver>
  [[nodiscard]] RAPT_INLINE auto operand(u32 number, int row = 0) const {
    return Operand<pipeline_of(kTensor).tile, kOver>(tile<kTensor>(number), row);
  }

  /// Waits until that tile has arrived. dO arrives with Q.
  template <Tensor kTensor>
  RAPT_INLINE void wait(u32 number) const {
    constexpr int kStages = pipeline_of(kTensor).stages;
    ptx::mbarrier_wait(full<kTensor>(number), number / kStages % 2);
  }

  /// Waits for an iteration's tiled bias, if any. `row` is the warp's first in the query tile.
  [[nodiscard]] RAPT_INLINE BiasTile bias(u32 iteration, int group, int row) const {
    if constexpr (kTiledBias) wait<kBias>(iteration);
    return {kBiasTile, base_ + kMap.bias + group * kBiasTile.bytes(), row, 0};
  }

  // Every warp calls these, once all are done with the tiles of that iteration or work tile.

  RAPT_INLINE void refill_q(u32 iteration) {
    iteration += kQStages;
    load_next<kQ>(params_.q, tile<kQ>(iteration), full<kQ>(iteration));
    if constexpr (kConfig.kBackward) {
      load_next<kDout>(params_.dout, tile<kDout>(iteration), full<kQ>(iteration));
    }
  }
  RAPT_INLINE void refill_bias() {
    if constexpr (kTiledBias) load_next<kBias>(params_.bias, tile<kBias>(0), full<kBias>(0));
  }
  template <Tensor kTensor>
  RAPT_INLINE void refill(u32 number) const {
    number += kTensor == kK ? kKStages : kVStages;
    if (!issues(kTensor)) return;
    load<kTensor>(kTensor == kK ? params_.k : params_.v, work_at(number).transfers[kTensor],
                  tile<kTensor>(number), full<kTensor>(number));
  }

 private:
  static constexpr SharedMap kMap = Table::kMap;
  static constexpr int kKStages = kConfig.k_stages;
  static constexpr int kVStages = kConfig.v_stages;
  static constexpr int kQStages = kConfig.q_stages;
  static constexpr TileShape kBiasTile = kConfig.bias_tile();
  static constexpr bool kTiledBias = kBiasTile.bytes() > 0;
  static constexpr int kMaxStages = max(max(kKStages, kVStages), kQStages);
  static_assert(kMaxStages < Table::kTableSize / 4, "loads must stay within the table");

  struct Pipeline {
    TileShape tile;
    u32 offset;
    int stages;
    int first_barrier;
  };

  static constexpr Pipeline pipeline_of(Tensor tensor) {
    constexpr int kQBarriers = kKStages + kVStages + 1;
    constexpr Pipeline kPipelines[] = {{kConfig.q_tile(), kMap.q, kQStages, kQBarriers},
                                       {kConfig.k_tile(), kMap.k, kKStages, 0},
                                       {kConfig.v_tile(), kMap.v, kVStages, kKStages},
                                       {kBiasTile, kMap.bias, 1, kKStages + kVStages},
                                       {kConfig.dout_tile(), kMap.dout, kQStages, kQBarriers}};
    return kPipelines[tensor];
  }

  RAPT_INLINE void complete(Work& work, WorkTile first, bool exists) const {
    const Params& params = reread(params_, first.head);
    const Sequence& sequence = first.sequence;
    const int kv_head =
        kConfig.kBackward ? first.head : first.head / static_cast<u32>(params.group);
    const u32 iterations = Table::assign(work, params, first, exists);

    const auto of_queries = [&](Tensor tensor, const Source& source) {
      Place place = head_of(tensor, source, sequence, first.head);
      place.first_row += first.tile * kWarpgroupRows;
      work.transfers[tensor] = {place, static_cast<int>(iterations)};
    };
    const auto of_keys = [&](Tensor tensor, const Source& source) {
      work.transfers[tensor] = {hopper::key_rows(source, sequence, kv_head).place(),
                                exists ? 1 : 0};
    };
    of_queries(kQ, params.q);
    if constexpr (kTiledBias) of_queries(kBias, params.bias);
    of_keys(kK, params.k);
    of_keys(kV, params.v);
    if constexpr (kConfig.kBackward) {
      of_queries(kDout, params.dout);
      of_keys(kDk, params.dk);
      of_keys(kDv, params.dv);
    } else {
      work.targets = RowTargets::of<kConfig.scores.type, /*kMaskMayFault=*/false>(
          params.results, params.scores, sequence, first.head, 0, 0);
    }
  }

  /// The TMA coordinates of a head's first row in Q, dO or the bias.
  static RAPT_INLINE Place head_of(Tensor tensor, const Source& source, const Sequence& sequence,
                                   int head) {
    constexpr TileShape kTile = kBiasTile;
    return tensor == kBias ? hopper::bias_rows(source, kTile, sequence, head).place()
                           : hopper::query_rows(source, sequence, head).place();
  }

  template <Tensor kTensor>
  RAPT_INLINE void prefetch(const Source& source) const {
    if (!issues(kTensor)) return;
    const hopper::MappedRows rows(source, work_at(0).transfers[kTensor].place);
    hopper::in_one_lane([&] { rows.prefetch<pipeline_of(kTensor).tile>(0); });
  }

  template <Tensor kTensor>
  static RAPT_INLINE void load(const Source& source, Transfer transfer, u32 to, u32 barrier) {
    if (ptx::any(transfer.tiles == 0)) return;
    constexpr TileShape kTile = pipeline_of(kTensor).tile;
    constexpr int kTiles = kTensor == kBias ? kConfig.warpgroups : 1;
    const hopper::MappedRows rows(source, transfer.place);
    hopper::in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(barrier, kTiles * kTile.bytes());
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        rows.load<kTile>(to + i * kTile.bytes(), 0, barrier, i * kConfig.own_keys());
      }
    });
  }

  /// Also advances the work tile's `Transfer` to its next query tile.
  template <Tensor kTensor>
  RAPT_INLINE void load_next(const Source& source, u32 to, u32 barrier) {
    if (!issues(kTensor)) return;
    Work& work = work_at(loading_);
    Transfer transfer = work.transfers[kTensor];
    load<kTensor>(source, transfer, to, barrier);
    if (ptx::any(transfer.tiles <= 1)) {
      loading_ += ptx::any(transfer.tiles == 1) ? 1 : 0;
      return;
    }
    --transfer.tiles;
    transfer.place.first_row += kWarpgroupRows;
    if (kConfig.kBackward && ptx::any(transfer.place.first_row >= Source::kRows)) {
      const Sequence& sequence = work.first.sequence;
      const u32 index = work.first.tile + work.iterations - transfer.tiles;
      const int head = work.first.head + index / ceil_div<u32>(sequence.q_rows, kWarpgroupRows);
      transfer.place = head_of(kTensor, reread(source, head), sequence, head);
    }
    __syncwarp();
    work.transfers[kTensor] = transfer;
    __syncwarp();
  }

  [[nodiscard]] RAPT_INLINE u32 barrier(u32 index) const {
    return base_ + kMap.barriers + index * ptx::kBarrierBytes;
  }
  template <Tensor kTensor>
  [[nodiscard]] RAPT_INLINE u32 full(u32 number) const {
    constexpr Pipeline kPipeline = pipeline_of(kTensor);
    return barrier(kPipeline.first_barrier + number % kPipeline.stages);
  }

  u32 loading_ = 0;  ///< The work tile whose queries are loaded next.
};

}  // namespace rapt::cuda::short_keys
