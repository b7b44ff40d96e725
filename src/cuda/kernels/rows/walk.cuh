// The skeleton of every row kernel: read a row once, merge one summary, write the row once.
//
// A team of threads holds a row in registers. It is a few lanes of a warp for a short row, a block
// for a long one, and a cluster of blocks beyond that. Most teams take one row and end, which
// leaves it to the hardware to overlap one team's loads with another's arithmetic. A team stays
// and takes row after row when it carries something between them (the parameters, or sums over
// rows), or is too large to share its multiprocessor. It then fetches ahead into a ring in shared
// memory. Each thread reads only the slots that it fetched, so the ring needs no barrier.
#pragma once

#include "cuda/kernels/rows/team.cuh"
#include "cuda/kernels/rows/tile.cuh"

namespace rapt::cuda {

inline constexpr bool kWritesResults = kConfig.pass != RowPass::summarise;

/// What is read for one row. A forward pass has only `values`.
struct RowInputs {
  MainTile values;
  MainTile dy;
  RowStatistics statistics;
};

/// One thread's slots in one stage of the ring. Scattered tensors bypass it.
class Stage {
 public:
  RAPT_INLINE explicit Stage(int index)
      : base_(ptx::dynamic_shared() + kConfig.ring_at() + index * kConfig.stage_bytes()) {}

  RAPT_INLINE void fetch(const RowOperands& operands, const Frame& frame) const {
    if (kStagesValues) fetch(operands.values, frame, 0);
    if (kStagesDy) fetch(operands.dy, frame, 1);
    if (kHasStatistics && frame.width > 0) {
      ptx::cp_async<sizeof(RowStatistics)>(statistics_slot(), operands.statistics + frame.row);
    }
    ptx::cp_async_commit();
  }

  /// Takes from global memory whatever the ring does not hold.
  [[nodiscard]] RAPT_INLINE RowInputs read(const RowOperands& operands, const Frame& frame) const {
    RowInputs inputs;
    inputs.values =
        kStagesValues ? read(0) : load_main<kConfig.scattered.values>(operands.values, frame);
    if (kConfig.backward()) {
      inputs.dy = kStagesDy ? read(1) : load_main<kConfig.scattered.dy>(operands.dy, frame);
    }
    if (kHasStatistics && kDepth > 0) {
      ptx::ld_shared_v2(statistics_slot(), inputs.statistics.mean,
                        inputs.statistics.inverse_deviation);
    } else if (kHasStatistics && frame.width > 0) {
      inputs.statistics = operands.statistics[frame.row];
    }
    return inputs;
  }

 private:
  static constexpr bool kStagesValues = kDepth > 0 && !kConfig.scattered.values;
  static constexpr bool kStagesDy = kDepth > 0 && kConfig.backward() && !kConfig.scattered.dy;
  static constexpr bool kHasStatistics = kConfig.kernel == RowKernel::norm_backward;

  [[nodiscard]] RAPT_INLINE u32 slot(int tile, int packet) const {
    return base_ + tile * kConfig.tile_bytes() + (packet * kThreads + threadIdx.x) * kPacketBytes;
  }

  [[nodiscard]] RAPT_INLINE u32 statistics_slot() const {
    return base_ + 2 * kConfig.tile_bytes() + threadIdx.x * u32{sizeof(RowStatistics)};
  }

  RAPT_INLINE void fetch(const RowTensor& tensor, const Frame& frame, int tile) const {
    for_each_read(tensor, frame, [&](int packet, const u8* address) {
      ptx::cp_async<kPacketBytes>(slot(tile, packet), address);
    });
  }

  [[nodiscard]] RAPT_INLINE MainTile read(int tile) const {
    MainTile result;
#pragma unroll
    for (int packet = 0; packet < kPackets; ++packet) {
      result.set(packet, ptx::ld_shared_v4(slot(tile, packet)));
    }
    return result;
  }

  u32 base_;
};

/// Calls `body(frame, inputs)` for each row of this thread's team, as often in every thread of a
/// group.
template <class Body>
RAPT_INLINE void for_each_row(const RowsParams& params, const Seat& seat, Body body) {
  if constexpr (kDepth == 0) {
    const Frame frame(params, seat, seat.first_turn());
    body(frame, Stage(0).read(params.operands, frame));
  } else {
    const i64 step = i64{params.groups.stride(seat.group)} * kTeams;
    const i64 end = params.groups.end(seat.group) * kTeams;
    const auto ahead = [&](i64 turn) {
      return Frame(params, seat, turn < end ? turn : params.rule.rows);
    };
#pragma unroll 1
    for (int stage = 0; stage < kDepth; ++stage) {
      Stage(stage).fetch(params.operands, ahead(seat.first_turn() + stage * step));
    }
    int stage = 0;
#pragma unroll 1
    for (i64 turn = seat.first_turn(); turn < end; turn += step) {
      const Frame frame(params, seat, turn);
      ptx::cp_async_wait<kDepth - 1>();
      const RowInputs inputs = Stage(stage).read(params.operands, frame);
      Stage(stage).fetch(params.operands, ahead(turn + kDepth * step));
      stage = stage + 1 == kDepth ? 0 : stage + 1;
      body(frame, inputs);
    }
  }
}

/// A norm's weight and bias at a thread's columns. A team that takes many rows keeps them in
/// registers, for which the host deals it rows of a single phase. Any other loads them late.
class Parameters {
 public:
  RAPT_INLINE Parameters(const RowsParams& params, const Seat& seat) {
    if (kDepth > 0) load(params.operands, Frame(params, seat, seat.first_turn()));
  }

  RAPT_INLINE void prepare(const RowOperands& operands, const Frame& frame) {
    if (kDepth == 0) load(operands, frame);
  }

  [[nodiscard]] RAPT_INLINE float weight(int packet, int element) const {
    return kConfig.has_weight ? weight_.at(packet, element) : 1.0F;
  }

  [[nodiscard]] RAPT_INLINE float bias(int packet, int element) const {
    return kConfig.has_bias ? bias_.at(packet, element) : 0.0F;
  }

 private:
  RAPT_INLINE void load(const RowOperands& operands, const Frame& frame) {
    if constexpr (kConfig.has_weight) {
      weight_ = load_side<kConfig.weight_type>(static_cast<u8*>(operands.weight.data),
                                               operands.weight.column, frame);
    }
    if constexpr (kConfig.has_bias) {
      bias_ = load_side<kConfig.bias_type>(static_cast<u8*>(operands.bias.data),
                                           operands.bias.column, frame);
    }
  }

  Tile<kConfig.weight_type> weight_;
  Tile<kConfig.bias_type> bias_;
};

}  // namespace rapt::cuda
