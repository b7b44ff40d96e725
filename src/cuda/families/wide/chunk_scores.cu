// The first kernel of the chunked backward pass: writes P and dS of a chunk to the workspace.
//
// A work tile is 128 x 128 scores, the most for which two consumers can hold both S and dP. Nothing
// stays resident: the head's columns stream by, so the head may have any size. While the consumers
// turn one tile into P and dS, the producer fills the pipeline for the next.

#include "cuda/families/wide/chunk_pipeline.cuh"
#include "cuda/kernels/tiles/score_gradient.cuh"
#include "cuda/kernels/tiles/store.cuh"

namespace rapt::cuda::hopper {
namespace {

constexpr auto kConfig = RAPT_CONFIG(ChunkScoresConfig);
constexpr ScoreOptions kScores = kConfig.scores;
constexpr int kSide = Chunk::kSide;
constexpr TileShape kBox = ChunkScoresConfig::kBox;
using Rules = ScoreRules<kScores, kSide, false>;

struct Message {
  WorkTile queries;
  int key_tile;
  u32 flags;
  int slot;
};
using Pipe = ChunkPipeline<kConfig, Message>;

constexpr int steps_of(int dim) { return ceil_div(dim, ChunkConfig::kDepth); }

RAPT_INLINE void load_tile(const ChunkParams& params, Pipe& pipe, u32 index) {
  const Chunk& chunk = params.chunk;
  const Chunk::Tile tile = chunk.tile_at(index);
  if (ptx::any(!chunk.keys_of(tile.strip).contains(tile.key_tile))) return;
  const WorkTile queries = queries_of(params, tile);
  const u32 flags = ptx::uniform(classify<kScores>(params, queries, tile.key_tile));
  if (flags == 0) return;
  pipe.send({queries, tile.key_tile, flags, chunk.slot_of(tile)});

  const auto stream = [&](const Source& of_queries, const Source& of_keys, int dim) {
    const MappedRows left = query_rows(of_queries, queries.sequence, queries.head);
    const MappedRows right =
        key_rows(of_keys, queries.sequence, static_cast<u32>(queries.head) / params.group);
#pragma unroll 1
    for (int step = 0; step < steps_of(dim); ++step) {
      pipe.fill<kBox>([&](u32 a, u32 b, u32 barrier) {
        left.load<kBox>(a, queries.tile * kSide, barrier, step * kBox.columns);
        right.load<kBox>(b, tile.key_tile * kSide, barrier, step * kBox.columns);
      });
    }
  };
  stream(params.q, params.k, kConfig.head_dim);
  stream(params.dout, params.v, kConfig.value_dim);
}

RAPT_INLINE void compute_tile(const ChunkParams& params, Pipe& pipe, const Message& message,
                              int warp) {
  const Sequence& sequence = message.queries.sequence;
  const int head = message.queries.head;
  const int row = message.queries.tile * kSide + warp * kWarpRows;
  const QueryPair queries(params.sums, sequence, head, row);
  float scores[kSide / 2] = {};
  pipe.multiply<Over::columns, kBox, Over::columns>(scores, steps_of(kConfig.head_dim), warp);
  const Rules rules(params.scores, sequence, head, row, message.key_tile * kSide,
                    ptx::uniform(message.flags), load_dropout_key<kScores>(params.scores));
  float dp[kSide / 2] = {};
  pipe.multiply<Over::columns, kBox, Over::columns>(dp, steps_of(kConfig.value_dim), warp);
  queries.gradients(rules, scores, dp, params.scores.scale_log2);

  // Rows past the last query may hold anything, and dK and dV sum over them.
  const auto store = [&](const u32(&pairs)[kSide / 4], int first_row) {
    const RowSpan rows = RowSpan::of(params.slots.layout, 2, {}, 0, message.slot * Chunk::kSlotRows,
                                     Chunk::kSlotRows, first_row + warp * kWarpRows, {0, kSide});
    store_words<kSide / 4>(rows, pipe.staging(warp),
                           [&](int i) { return queries.exists(i % 2) ? pairs[i] : 0; });
  };
  u32 pairs[kSide / 4];
  pack_fragment<kScores.type>(scores, pairs);
  rules.drop(pairs);
  store(pairs, 0);
  pack_fragment<kScores.type>(dp, pairs);
  store(pairs, kSide);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(ChunkConfig::threads(), 1)
    rapt_wide_scores(const __grid_constant__ ChunkParams params) {
  Pipe::run(
      params, params.chunk.slots(), [&](Pipe& pipe, u32 index) { load_tile(params, pipe, index); },
      [&](Pipe& pipe, const Message& message, int warp) {
        compute_tile(params, pipe, message, warp);
      });
}

}  // namespace rapt::cuda::hopper
