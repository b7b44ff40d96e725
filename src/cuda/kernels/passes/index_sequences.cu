// Turns the lengths of a ragged batch into a table of its tiles, without the host seeing them.
//
// One block does one side. It checks the offsets, and sorts the sequences coarsely by the length
// of their other side, so that the longest work items start first. The order within a size class
// varies from run to run, which no result depends on.
//
// Where the short sequences have a kernel of their own, this one runs beside it.

#include "cuda/kernels/short/ragged.cuh"

namespace rapt::cuda {
namespace {

constexpr int kThreads = IndexConfig::kThreads;
constexpr int kClasses = 128;
constexpr int kWarps = kThreads / ptx::kWarpThreads;
static_assert(kClasses <= kThreads);

/// Joins the values of all earlier threads, and of all earlier calls with this `carry`.
template <class Join>
RAPT_INLINE int scan_before(int value, int& carry, Join join) {
  __shared__ int warp_totals[kWarps];
  const auto through_lane = [&](int mine) {
    for (int distance = 1; distance < ptx::kWarpThreads; distance *= 2) {
      const int earlier = __shfl_up_sync(ptx::kAllLanes, mine, distance);
      if (ptx::lane() >= distance) mine = join(mine, earlier);
    }
    return mine;
  };
  const int within_warp = through_lane(value);
  if (ptx::lane() == ptx::kWarpThreads - 1) warp_totals[threadIdx.x / 32] = within_warp;
  __syncthreads();
  const int totals = through_lane(warp_totals[ptx::lane() % kWarps]);
  __syncthreads();

  const int warp = ptx::warp();
  const int earlier_warps = ptx::shfl(totals, warp - 1);
  const int earlier_lanes = ptx::shfl(within_warp, ptx::lane() - 1);
  const int before =
      join(carry, join(warp > 0 ? earlier_warps : 0, ptx::lane() > 0 ? earlier_lanes : 0));
  carry = join(carry, ptx::shfl(totals, kWarps - 1));
  return before;
}

/// Four classes to an octave, longest first.
RAPT_INLINE int class_of(int length) {
  return kClasses - 1 - ((__float_as_int(length + 1.0F) - __float_as_int(1.0F)) >> 21);
}

/// The rows of one side that one thread answers for: a sequence, and the unused ones around it.
struct Pieces {
  Sequence sequence;
  Claim claim;

  /// Calls `visit(sequence, rows, other_rows)` for each piece that has rows.
  template <class Visit>
  RAPT_INLINE void for_each(bool keys, Visit visit) const {
    if (!claim.used.empty()) {
      visit(sequence, claim.used.size(), keys ? sequence.q_rows : sequence.k_rows);
    }
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const Range rows = side == 0 ? Range{claim.all.begin, claim.used.begin}
                                   : Range{claim.used.end, claim.all.end};
      if (rows.empty()) continue;
      const Sequence unused{.index = -1,
                            .batch = sequence.batch,
                            .q_start = rows.begin,
                            .q_rows = keys ? 0 : rows.size(),
                            .k_start = rows.begin,
                            .k_rows = keys ? rows.size() : 0};
      visit(unused, rows.size(), 0);
    }
  }
};

/// Reads sequence `index`, if there is one. The whole block calls it, on consecutive sequences;
/// `reach` carries how far the earlier ones went on each side.
RAPT_INLINE Pieces read_pieces(const IndexParams& params, bool keys, int index, int (&reach)[2]) {
  const BatchLayout& layout = params.batch;
  const bool exists = index < layout.sequences;
  const BatchIndex batch = layout.batch_of(index);
  const int q_reach = exists ? layout.q.reach(batch) : 0;
  const int k_reach = exists ? layout.k.reach(batch) : 0;
  const int q_floor = scan_before(q_reach, reach[0], greater<int>);
  const int k_floor = scan_before(k_reach, reach[1], greater<int>);
  if (!exists) {
    // A packed tensor may have rows but no sequence.
    const SideLayout& side = keys ? layout.k : layout.q;
    return {.claim = {.all = {0, index == 0 && side.offsets.present ? side.rows : 0}}};
  }

  Claim q = layout.q.claim(batch, q_floor, index == layout.sequences - 1);
  Claim k = layout.k.claim(batch, k_floor, index == layout.sequences - 1);
  if (q.bad || k.bad) {
    if (params.status != nullptr) *params.status = 1;
    q.used.end = q.used.begin;
    k.used.end = k.used.begin;
  }
  const Sequence sequence = layout.sequence(index, q.used, k.used);
  if (!keys && params.sequences != nullptr) params.sequences[index] = sequence;
  return {sequence, keys ? Claim(k) : Claim(q)};
}

RAPT_INLINE void index_side(const IndexParams& params, LengthLimits short_limits) {
  __shared__ int class_ends[kClasses];
  if (threadIdx.x == 0 && params.claimed != nullptr) *params.claimed = 0;
  const bool keys = blockIdx.x == 1;
  const TileTable& table = keys ? params.keys : params.queries;
  if (table.entries == nullptr) return;

  // The first round counts the tiles in each class, and the second puts them in place.
  const bool has_class = threadIdx.x < kClasses;
  if (has_class) class_ends[threadIdx.x] = 0;
  const int sequences = greater(params.batch.sequences, 1);
  Pieces pieces;
#pragma unroll 1
  for (int round = 0; round < 2; ++round) {
    __syncthreads();
    int reach[2] = {};
#pragma unroll 1
    for (int first = 0; first < sequences; first += kThreads) {
      if (round == 0 || sequences > kThreads) {
        pieces = read_pieces(params, keys, first + threadIdx.x, reach);
      }
      pieces.for_each(keys, [&](const Sequence& sequence, int rows, int other_rows) {
        if (short_limits.hold(sequence)) return;
        if (sequence.index >= 0 && rows < table.fewest_rows) return;
        const int count = ceil_div<u32>(rows, table.tile_rows);
        const int start = atomicAdd(&class_ends[class_of(other_rows)], count);
        if (round == 0) return;
#pragma unroll 1
        for (int tile = 0; tile < count; ++tile)
          table.entries[start + tile] = {sequence, start, count};
      });
    }
    if (round == 1) return;
    __syncthreads();
    int total = 0;
    const int start = scan_before(has_class ? class_ends[threadIdx.x] : 0, total,
                                  [](int a, int b) { return a + b; });
    if (has_class) class_ends[threadIdx.x] = start;
    if (threadIdx.x == 0) *table.size = total;
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    rapt_index_sequences(const __grid_constant__ IndexParams params) {
  LengthLimits short_limits = params.short_limits;
  if (short_limits.keys == 0) {
    ptx::follow_previous_kernel();
  } else if (!offsets_are_sound(params.batch, [](int, Starts, Starts) {})) {
    short_limits = {};
  }
  index_side(params, short_limits);
  // The kernel for short sequences let this one start only after all before it had ended. The next
  // waits for this one alone, and so this one has to outlast it.
  if (params.short_limits.keys > 0) {
    ptx::launch_dependents();
    ptx::wait_for_previous_kernel();
  }
}

}  // namespace rapt::cuda
