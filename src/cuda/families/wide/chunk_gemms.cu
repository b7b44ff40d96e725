// The second kernel of the chunked backward pass: dQ = dS K, dK = dS^T Q and dV = P^T dO, from the
// tiles of P and dS in the workspace.
//
// A work tile is 128 rows of a gradient by up to 256 columns. If its rows have scores in other
// chunks, or other splits, their sum passes through a float32 accumulator. Only one work tile of a
// launch touches each, so there are no atomics, and no CTA waits for another.

#include "cuda/families/wide/chunk_pipeline.cuh"
#include "cuda/kernels/tiles/tile_iterator.cuh"
#include "cuda/kernels/tiles/write_gradients.cuh"

namespace rapt::cuda::hopper {
namespace {

using Gradient = Chunk::Gradient;
constexpr auto kConfig = RAPT_CONFIG(ChunkGemmsConfig);
constexpr ScoreOptions kScores = kConfig.scores;
constexpr int kSide = Chunk::kSide;
constexpr int kDepth = ChunkConfig::kDepth;
constexpr int kTileSteps = kSide / kDepth;
constexpr TileShape kBox = ChunkGemmsConfig::kBox;

template <Gradient kGradient>
constexpr int kDim = kGradient == Gradient::dv ? kConfig.value_dim : kConfig.head_dim;
/// Operand B: rows of K, Q or dO.
template <Gradient kGradient>
constexpr TileShape kInput{kDepth, kConfig.block_columns(kDim<kGradient>)};

struct Message {
  WorkTile rows;  ///< Of the gradient.
  Gradient gradient;
  int block;
  int steps;
  int accumulator;
  int earlier;
  bool finishes;
};
using Pipe = ChunkPipeline<kConfig, Message>;

/// Calls `action.operator()<gradient>()`.
template <class Action>
RAPT_INLINE void with_gradient(Gradient gradient, Action action) {
  if (gradient == Gradient::dq) {
    action.template operator()<Gradient::dq>();
  } else if (gradient == Gradient::dk) {
    action.template operator()<Gradient::dk>();
  } else {
    action.template operator()<Gradient::dv>();
  }
}

/// The tiles of scores that a work tile sums over, for a `TileIterator`.
class SummedTiles {
 public:
  static constexpr bool kSparse = TileSource<kScores>::kSparse;

  RAPT_INLINE SummedTiles(const ChunkParams& params, const Chunk::Sum& sum)
      : params_(params), sum_(sum) {}

  [[nodiscard]] RAPT_INLINE Range candidates() const { return {0, sum_.tiles}; }
  [[nodiscard]] static RAPT_INLINE Iteration iteration(int candidate, u32 flags) {
    return {candidate, 0, flags};
  }

  [[nodiscard]] RAPT_INLINE u32 flags_of(int candidate) const {
    if constexpr (!kSparse) return kVisible;
    const Chunk::Tile tile = params_.chunk.tile_of(sum_, candidate);
    return classify<kScores>(params_, queries_of(params_, tile), tile.key_tile);
  }

 private:
  const ChunkParams& params_;
  const Chunk::Sum& sum_;
};

template <Gradient kGradient>
RAPT_INLINE void load_tile(const ChunkParams& params, Pipe& pipe, Chunk::Tile tile, int block) {
  constexpr bool kIsDq = kGradient == Gradient::dq;
  constexpr TileShape kShape = kInput<kGradient>;
  const WorkTile queries = queries_of(params, tile);
  const int first_row =
      params.chunk.slot_of(tile) * Chunk::kSlotRows + (kGradient == Gradient::dv ? 0 : kSide);
  const MappedRows scores(params.slots, 2, {}, 0, first_row, kSide);
  const MappedRows input =
      kIsDq ? key_rows(params.k, queries.sequence, static_cast<u32>(queries.head) / params.group)
            : query_rows(kGradient == Gradient::dk ? params.q : params.dout, queries.sequence,
                         queries.head);
  const int row = (kIsDq ? tile.key_tile : queries.tile) * kSide;
#pragma unroll 1
  for (int summed = 0; summed < kSide; summed += kDepth) {
    pipe.fill<kShape>([&](u32 a, u32 b, u32 barrier) {
#pragma unroll
      for (int consumer = 0; consumer < ChunkConfig::groups.consumers; ++consumer) {
        const int own = consumer * kWarpgroupRows;
        scores.load<kBox>(a + consumer * ChunkConfig::kConsumerBytes, kIsDq ? own : summed, barrier,
                          kIsDq ? summed : own);
      }
      input.load<kShape>(b, row + summed, barrier, block * kShape.columns);
    });
  }
}

RAPT_INLINE void load_sum(const ChunkParams& params, Pipe& pipe, u32 index) {
  const Chunk::Sum sum = params.chunk.sum_at(index);
  if (ptx::any(sum.is_idle())) return;
  TileIterator<SummedTiles> tiles(params, sum);
  // A sum without tiles may have no first strip.
  const bool is_dq = sum.gradient == Gradient::dq;
  WorkTile rows = queries_of(params, {sum.first.unit, is_dq ? sum.first.strip : 0});
  if (!is_dq) rows = {rows.sequence, sum.first.unit % params.kv_heads, sum.first.key_tile};
  pipe.send({rows, sum.gradient, sum.block, tiles.iterations() * kTileSteps, sum.accumulator,
             sum.earlier, sum.finishes});
#pragma unroll 1
  for (Iteration next = tiles.next(); next.flags != 0; next = tiles.next()) {
    with_gradient(sum.gradient, [&]<Gradient kGradient>() {
      load_tile<kGradient>(params, pipe, params.chunk.tile_of(sum, next.tile), sum.block);
    });
  }
}

template <Gradient kGradient>
RAPT_INLINE void compute_sum(const ChunkParams& params, Pipe& pipe, const Message& message,
                             int warp) {
  constexpr bool kIsDq = kGradient == Gradient::dq;
  constexpr TileShape kShape = kInput<kGradient>;
  float acc[kShape.columns / 2] = {};
  pipe.multiply<kIsDq ? Over::columns : Over::rows, kShape, Over::rows>(
      acc, ptx::uniform(message.steps), warp);

  const auto accumulator = [&](int i) {
    constexpr int kThreads = ChunkConfig::groups.consumer_warps() * ptx::kWarpThreads;
    float* const first = kIsDq ? params.dq_accumulators : params.dkv_accumulators;
    return GlobalAccumulator<kThreads>(
        first + (message.accumulator + i) * kConfig.accumulator_floats(),
        warp * ptx::kWarpThreads + ptx::lane_here());
  };
  const int earlier = ptx::uniform(message.earlier);
#pragma unroll 1
  for (int i = 0; i < earlier; ++i) accumulator(i).template load<true>(acc);
  if (!ptx::any(message.finishes)) return accumulator(0).contribute(acc, true, false);

  const WorkTile& rows = message.rows;
  const int row = rows.tile * kSide + warp * kWarpRows;
  const Range columns = tile_range(message.block, kShape.columns).intersect({0, kDim<kGradient>});
  if constexpr (kIsDq) {
    write_dq<kScores.type>(params.sums, params.scores, rows.sequence, rows.head, row, columns, acc,
                           pipe.staging(warp));
  } else {
    write_dkv<kScores.type, kGradient == Gradient::dk>(params.sums, params.scores, rows, row,
                                                       columns, acc, pipe.staging(warp));
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(ChunkConfig::threads(), 1)
    rapt_wide_gemms(const __grid_constant__ ChunkParams params) {
  Pipe::run(
      params, params.chunk.sums(), [&](Pipe& pipe, u32 index) { load_sum(params, pipe, index); },
      [&](Pipe& pipe, const Message& message, int warp) {
        const auto gradient = Gradient{ptx::uniform(static_cast<int>(message.gradient))};
        with_gradient(gradient, [&]<Gradient kGradient>() {
          compute_sum<kGradient>(params, pipe, message, warp);
        });
      });
}

}  // namespace rapt::cuda::hopper
