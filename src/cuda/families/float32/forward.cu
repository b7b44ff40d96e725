// Attention forward on Hopper for float32 in two planes (tiles/planes.cuh), up to head size 128.
//
// The roles are those of forward/kernel.cu, without the turns: with three products for every one,
// the consumers keep the tensor cores busy during each other's softmax by themselves.
// Every sum is formed as in portable/products.cuh, whose backward pass must meet the same scores.

#include "cuda/families/float32/config.hpp"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/scores.cuh"
#include "cuda/kernels/tiles/walk.cuh"
#include "cuda/kernels/tiles/weights.cuh"
#include "cuda/kernels/tiles/write_rows.cuh"

namespace rapt::cuda::hopper {
namespace {

using Config = Float32ForwardConfig;
constexpr auto kConfig = RAPT_CONFIG(Config);
constexpr auto kMap = kConfig.shared_map();
constexpr ScoreOptions kScores = kConfig.scores;
constexpr int kPlanes = Config::planes;
constexpr Scalar kElement = kPlaneType<kPlanes>;
constexpr int kKeys = Config::keys();
constexpr int kRun = run_of(kPlanes);
constexpr TileShape kQTile = kConfig.q_tile();
constexpr TileShape kKTile = kConfig.k_tile();
constexpr TileShape kVTile = kConfig.v_tile();

/// Travels with a tile of K or V.
struct alignas(16) TileMessage {
  float units[kKeys];
  Step step;
};
static_assert(sizeof(TileMessage) == Config::kMessageBytes);

struct Shared {
  u32 base = ptx::dynamic_shared();
  Ring<Config::kItemSlots, kItemBytes> item_ring{base + kMap.item_ring};
  Ring<1> q_ring{base + kMap.q_ring};
  Ring<kConfig.kv_slots, Config::kMessageBytes> k_ring{base + kMap.k_ring};
  Ring<kConfig.kv_slots, Config::kMessageBytes> v_ring{base + kMap.v_ring};

  RAPT_INLINE u32 q(int plane) const { return base + kMap.q + plane * kQTile.bytes(); }
  RAPT_INLINE u32 k(Slot slot, int plane) const {
    return base + kMap.k + (slot.index * kPlanes + plane) * kKTile.bytes();
  }
  RAPT_INLINE u32 v(Slot slot, int plane) const {
    return base + kMap.v + (slot.index * kPlanes + plane) * kVTile.bytes();
  }
};

template <TileShape kShape>
RAPT_INLINE void fill_planes(const Slot& slot, u32 tiles, const MappedRows& rows, int row) {
  in_one_lane([&] {
    ptx::mbarrier_arrive_expect_tx(slot.full(), kPlanes * kShape.bytes());
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      rows.load<kShape>(tiles + plane * kShape.bytes(), row, slot.full(), plane * kShape.columns);
    }
  });
}

/// Past the end of the sequence, 0.
RAPT_INLINE float unit_of(const Source& source, BatchIndex batch, int head, int start, int rows,
                          int row) {
  const float unit =
      *source.units.at<float>(source.units.offset(batch, head, start + lesser(row, rows - 1)));
  return row < rows ? unit : 0;
}

RAPT_INLINE void load_item(const ForwardParams& params, Shared& shared, const Slot& item_slot) {
  const WorkItem& item = item_slot.message<ItemMessage>().item;
  const Sequence& sequence = item.sequence;
  Walk<KeyTiles<kScores.mask, kConfig.queries(), kKeys>> walk(params.scores.mask_cells, item);
  const int steps = walk.steps();
  publish_item(item_slot, steps);
  if (steps == 0) return;
  fill_planes<kQTile>(shared.q_ring.next_empty(), shared.q(0),
                      query_rows(params.q, sequence, item.head), item.tile * kConfig.queries());

  const int kv_head = static_cast<u32>(item.head) / params.group;
#pragma unroll 1
  for (Step step = walk.next(); step.flags != 0; step = walk.next()) {
    const int key = step.tile * kKeys;
    const auto units_of = [&](const Source& source) {
      const auto unit = [&](int i) {
        return unit_of(source, sequence.batch, kv_head, sequence.k_start, sequence.k_rows,
                       key + 2 * ptx::lane() + i);
      };
      return float2{unit(0), unit(1)};
    };
    const auto next_slot = [&](auto& ring, float2 units) {
      const Slot slot = ring.next_empty();
      auto& message = slot.message<TileMessage>();
      reinterpret_cast<float2*>(message.units)[ptx::lane()] = units;
      message.step = step;
      return slot;
    };
    const float2 k_units = units_of(params.k);
    const float2 v_units = units_of(params.v);
    const Slot k_slot = next_slot(shared.k_ring, k_units);
    fill_planes<kKTile>(k_slot, shared.k(k_slot, 0), key_rows(params.k, sequence, kv_head), key);
    const Slot v_slot = next_slot(shared.v_ring, v_units);
    fill_planes<kVTile>(v_slot, shared.v(v_slot, 0), key_rows(params.v, sequence, kv_head), key);
  }
}

/// Calls `use(i, value)` with each element of A B, given a function for each plane of either.
template <int kTerms, int kColumns, class A, class B, class Use>
RAPT_INLINE void multiply_planes(A a, B b, Use use) {
  float large[kColumns / 2] = {};
  float small[kColumns / 2] = {};
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kTerms / 16; ++step) {
    multiply_step<kElement>(small, a(0), b(1), step, step > 0);
    multiply_step<kElement>(small, a(1), b(0), step, true);
  }
  multiply<kElement, kTerms>(large, a(0), b(0), false);
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(large);
  ptx::pin(small);
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) use(i, large[i] + small[i]);
}

using Scores = float[kKeys / 2];
using Out = float[kConfig.value_dim / 2];
using Probabilities = Weights<kScores.type, kPlanes, kKeys>;

template <int kFirst = 0>
RAPT_INLINE void add_scores(const Shared& shared, const Slot& slot, int row, Scores& scores) {
  multiply_planes<lesser(kConfig.head_dim - kFirst, kRun), kKeys>(
      [&](int plane) { return Operand<kQTile, Over::columns>(shared.q(plane), row, kFirst); },
      [&](int plane) { return Operand<kKTile, Over::columns>(shared.k(slot, plane), 0, kFirst); },
      [&](int i, float value) { scores[i] = kFirst == 0 ? value : scores[i] + value; });
  if constexpr (kFirst + kRun < kConfig.head_dim)
    add_scores<kFirst + kRun>(shared, slot, row, scores);
}

/// 64 columns at a time, as the two sums of each need registers beside the output's.
template <int kFirst = 0>
RAPT_INLINE void add_values(const Shared& shared, const Slot& slot, Probabilities& weights,
                            Out& out) {
  // The tile is long since there. The wait's branch keeps ptxas from holding both runs' sums at
  // once.
  if constexpr (kFirst > 0 && kScores.dropout) slot.wait_until_full();
  for (int plane = 0; plane < kPlanes; ++plane) ptx::pin(weights.planes[plane].pairs);
  multiply_planes<kKeys, lesser(kConfig.value_dim - kFirst, 64)>(
      [&](int plane) -> const auto& { return weights.planes[plane]; },
      [&](int plane) { return Operand<kVTile, Over::rows>(shared.v(slot, plane), 0, kFirst); },
      [&](int i, float value) {
        out[kFirst / 2 + i] = fmaf(value, weights.unit[half_of(i)], out[kFirst / 2 + i]);
      });
  if constexpr (kFirst + 64 < kConfig.value_dim)
    add_values<kFirst + 64>(shared, slot, weights, out);
}

/// `warp` counts from the first consumer warp.
RAPT_INLINE void consume(const ForwardParams& params, int warp) {
  Shared shared;
  const u64 dropout_key = load_dropout_key<kScores>(params.scores);
  for_each_item(shared.item_ring, [&](const WorkItem& item, int steps) {
    const Sequence& sequence = item.sequence;
    const int row = item.tile * kConfig.queries() + warp * kWarpRows;
    Out out = {};
    OnlineSoftmax<kScores.type> softmax;
    Slot q_slot{};
    float q_units[2] = {};
    if (steps > 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        q_units[half] = unit_of(params.q, sequence.batch, item.head, sequence.q_start,
                                sequence.q_rows, row + lane_row() + 8 * half);
      }
      q_slot = shared.q_ring.next_full();
    }

#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const Slot k_slot = shared.k_ring.next_full();
      Scores scores = {};
      add_scores(shared, k_slot, warp / 4 * kSlabRows, scores);
      const TileMessage& keys = k_slot.message<TileMessage>();
      const Step step = keys.step;
      apply_units(scores, q_units, keys.units);
      k_slot.release();
      q_slot.release(left == 1);

      const ScoreRules<kScores, kKeys, false> rules(params.scores, sequence, item.head, row,
                                                    step.tile * kKeys, ptx::uniform(step.flags),
                                                    dropout_key);
      rules.apply(scores);
      softmax.exact_tile(scores, out, params.scores.to_exponent);
      rules.drop(scores);
      const Slot v_slot = shared.v_ring.next_full();
      Probabilities weights;
      weights.set(scores, v_slot.message<TileMessage>().units);
      add_values(shared, v_slot, weights, out);
      v_slot.release();
    }
    RowWriter<kScores.type>(params.results, params.scores, item, row, {0, kConfig.value_dim},
                            softmax)
        .write(out, Unstaged{});
  });
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), 1)
    rapt_hopper_forward_float32(const __grid_constant__ ForwardParams params) {
  run_roles<kConfig.groups>(
      [&] {
        constexpr int kReaders = kConfig.groups.consumer_warps();
        const Shared shared;
        shared.item_ring.initialise(1, kReaders);
        shared.q_ring.initialise(1, kReaders);
        shared.k_ring.initialise(1, kReaders);
        shared.v_ring.initialise(1, kReaders);
      },
      [&](int warp) {
        if (warp > 0) return;
        Shared shared;
        if (ptx::any(!params.guard.passes())) {
          return publish_item(shared.item_ring.next(), ItemMessage::kNoMoreItems);
        }
        publish_items(shared.item_ring, params.schedule, false,
                      [&](const Slot& slot) { load_item(params, shared, slot); });
      },
      [&](int warp) { consume(params, warp); });
}

}  // namespace rapt::cuda::hopper
