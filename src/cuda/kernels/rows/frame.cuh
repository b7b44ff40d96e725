// Which columns of which row a thread holds.
//
// Threads move packets of 16 bytes, and neighbouring lanes move neighbouring packets. Packets are
// aligned as the memory of a contiguous tensor is, not to the start of their row, so rows of any
// width get wide accesses. A row of 13 halves that starts 5 elements into a packet:
//
//   packet    0               1               2
//   column    . . . . . 0 1 2 3 4 5 6 7 8 9 A B C . . . . . .      (the phase is 5)
//
// The phase follows from the row's number and the width alone. A row is therefore summed in the
// same order, and gives the same bits, wherever its tensors lie.
#pragma once

#include "cuda/kernels/ptx/warp.cuh"
#include "cuda/kernels/rows/config.hpp"

namespace rapt::cuda {

inline constexpr auto kConfig = RAPT_CONFIG(RowsConfig);
inline constexpr int kLanes = kConfig.tiling.lanes;
inline constexpr int kTeams = kConfig.tiling.teams;
inline constexpr int kPackets = kConfig.tiling.packets;
inline constexpr int kCluster = kConfig.tiling.cluster;
inline constexpr int kDepth = kConfig.tiling.depth;
inline constexpr int kThreads = kConfig.threads();
inline constexpr int kPacketColumns = kConfig.packet_columns();

static_assert(kThreads % ptx::kWarpThreads == 0, "shuffles take whole warps");
static_assert(kLanes <= ptx::kWarpThreads || kTeams == 1, "a wide team uses the block's barrier");
static_assert(kLanes > ptx::kWarpThreads || (kCluster == 1 && kConfig.pass == RowPass::whole));

#define RAPT_ROWS_KERNEL \
  extern "C" __global__ __launch_bounds__(kThreads, kConfig.tiling.blocks) void

/// This thread's place in the grid.
struct Seat {
  int lane;
  int team;
  int segment;
  int group;
  i64 first_item;

  RAPT_INLINE explicit Seat(const RowsParams& params) {
    const u32 segments = kConfig.pass == RowPass::whole ? kCluster : params.segments;
    lane = static_cast<int>(threadIdx.x % kLanes);
    team = kTeams == 1 ? 0 : static_cast<int>(threadIdx.x / kLanes);
    segment = static_cast<int>(blockIdx.x % segments);
    group = static_cast<int>(blockIdx.x / segments);
    first_item = kDepth > 0 ? params.groups.first(group) : group;
  }

  /// The rows are numbered in the order in which they are taken. This is the block's first.
  [[nodiscard]] RAPT_INLINE i64 first_turn() const { return first_item * kTeams; }
};

/// The row that is taken at `turn`. A second pass runs backwards, to meet what L2 still holds.
RAPT_INLINE i64 row_at(const RowsParams& params, i64 turn) {
  if (kConfig.pass == RowPass::finish) turn = params.rule.rows - 1 - turn;
  return kConfig.mask_order ? params.order(turn) : turn;
}

RAPT_INLINE int phase_of(const RowsParams& params, i64 row) {
  if (!kConfig.varlen) return 0;
  return static_cast<int>(static_cast<u32>(row) * params.rule.width % kPacketColumns);
}

/// A thread's share of one row. Element e of packet p is column `start(p) + e`.
struct Frame {
  i64 row;
  int first;    ///< Negative where the row starts within the thread's first packet.
  int width;    ///< 0 for a team that has no row, which still takes part in every exchange.
  int visible;  ///< The columns from here on are hidden by the causal rule, and are not read.

  RAPT_INLINE Frame(const RowsParams& params, const Seat& seat, i64 block_turn) {
    const i64 turn = block_turn + seat.team;
    row = row_at(params, turn);
    first = seat.segment * kConfig.segment_columns() + seat.lane * kPacketColumns -
            phase_of(params, row);
    width = turn < params.rule.rows ? params.rule.width : 0;
    visible = kConfig.causal ? min(params.rule.causal_width(row), width) : width;
  }

  [[nodiscard]] RAPT_INLINE int start(int packet) const {
    return first + packet * kLanes * kPacketColumns;
  }

  /// Whether any element of a packet is visible.
  [[nodiscard]] RAPT_INLINE bool reads(int packet) const {
    return (kConfig.varlen && packet == 0 ? max(first, 0) : start(packet)) < visible;
  }

  [[nodiscard]] RAPT_INLINE bool sees(int packet, int element) const {
    if (!kConfig.varlen && !kConfig.causal) return reads(packet);
    return within(packet, element, visible);
  }

  [[nodiscard]] RAPT_INLINE bool owns(int packet, int element) const {
    return within(packet, kConfig.varlen ? element : 0, width);
  }

  /// How many elements the thread sees.
  [[nodiscard]] RAPT_INLINE int seen() const {
    int count = 0;
#pragma unroll
    for (int packet = 0; packet < kPackets; ++packet) {
      count += clamp(visible - start(packet), 0, kPacketColumns);
    }
    return count + min(first, 0);
  }

 private:
  [[nodiscard]] RAPT_INLINE bool within(int packet, int element, int end) const {
    if (kConfig.varlen && packet == 0 && first < -element) return false;
    return start(packet) - first + element < end - first;
  }
};

/// Calls `body(packet, element)` for all that a thread holds, unrolled.
template <class Body>
RAPT_INLINE void for_each_element(Body body) {
#pragma unroll
  for (int packet = 0; packet < kPackets; ++packet) {
#pragma unroll
    for (int element = 0; element < kPacketColumns; ++element) body(packet, element);
  }
}

}  // namespace rapt::cuda
