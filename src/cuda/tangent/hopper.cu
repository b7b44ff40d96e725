// Attention and its tangent in one pass on Hopper, for 16-bit heads up to 128. rows.cuh has the
// recurrence.
//
// One producer warp loads by TMA, and each of two consumer warpgroups owns 64 queries. A stage of
// Q, K or V holds a tile of that tensor and one of its tangent, and has a full and an empty
// barrier. An iteration has up to six GEMMs for one softmax, so there is no ping-pong: the
// exponentials run during the two GEMMs of S', and the other warpgroup's GEMMs cover the rest.
// O, O', S and S' are all in registers, which limits a tile to 64 keys with heads of 128.

#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/tangent/rows.cuh"

namespace rapt::cuda::hopper {
namespace {

using Config = TangentConfig;
constexpr auto kConfig = RAPT_CONFIG(Config);
constexpr auto kMap = kConfig.shared_map();
constexpr ScoreOptions kScores = kConfig.scores;
constexpr TangentOptions kTangents = kConfig.tangents;
constexpr Scalar kType = kScores.type;
constexpr int kKeys = kConfig.keys();
constexpr TileShape kQTile = kConfig.q_tile();
constexpr TileShape kKTile = kConfig.k_tile();
constexpr TileShape kVTile = kConfig.v_tile();
constexpr int kQParts = Config::parts(kTangents.q);
constexpr int kKParts = Config::parts(kTangents.k);
constexpr int kVParts = Config::parts(kTangents.v);

// The parts of a stage.
constexpr int kPrimal = 0;
constexpr int kTangent = 1;

using Rows = TangentRows<kScores, kTangents, kKeys, kConfig.value_dim>;

struct Shared {
  u32 base = ptx::dynamic_shared();
  Pipeline<Config::kWorkStages, kWorkTileBytes> work_pipeline{base + kMap.work_pipeline};
  Pipeline<kConfig.q_stages> q_pipeline{base + kMap.q_pipeline};
  Pipeline<kConfig.kv_stages, kIterationBytes> k_pipeline{base + kMap.k_pipeline};
  Pipeline<kConfig.kv_stages> v_pipeline{base + kMap.v_pipeline};
  Buffers<kMap.q, kQTile.bytes(), kQParts> q{base};
  Buffers<kMap.k, kKTile.bytes(), kKParts> k{base};
  Buffers<kMap.v, kVTile.bytes(), kVParts> v{base};
};

/// Each `fill` is one arrival on the stage's full barrier.
RAPT_INLINE void load_work_tile(const TangentParams& params, Shared& shared,
                                const Stage& work_stage) {
  const WorkTile& work_tile = work_stage.message<WorkTileMessage>().work_tile;
  const Sequence& sequence = work_tile.sequence;
  TileIterator<KeyTiles<kScores, kConfig.queries(), kKeys>> tiles(params.scores, work_tile);
  const int iterations = tiles.iterations();
  publish_work_tile(work_stage, iterations);
  if (iterations == 0) return;

  const Stage q_stage = shared.q_pipeline.next_empty();
  const auto load_q = [&](const Source& source, int part) {
    fill<kQTile>(q_stage, shared.q(q_stage, part), query_rows(source, sequence, work_tile.head),
                 work_tile.tile * kConfig.queries());
  };
  load_q(params.q, kPrimal);
  if constexpr (kTangents.q) load_q(params.tangents.q, kTangent);

  const int kv_head = static_cast<u32>(work_tile.head) / params.group;
  const MappedRows k[] = {key_rows(params.k, sequence, kv_head),
                          key_rows(params.tangents.k, sequence, kv_head)};
  const MappedRows v[] = {key_rows(params.v, sequence, kv_head),
                          key_rows(params.tangents.v, sequence, kv_head)};
#pragma unroll 1
  for (Iteration iteration = tiles.next(); iteration.flags != 0; iteration = tiles.next()) {
    const int key = iteration.tile * kKeys;
    const Stage k_stage = shared.k_pipeline.next_empty();
    k_stage.message<Iteration>() = iteration;
#pragma unroll
    for (int part = 0; part < kKParts; ++part)
      fill<kKTile>(k_stage, shared.k(k_stage, part), k[part], key);
    const Stage v_stage = shared.v_pipeline.next_empty();
#pragma unroll
    for (int part = 0; part < kVParts; ++part)
      fill<kVTile>(v_stage, shared.v(v_stage, part), v[part], key);
  }
}

/// Starts S = Q K^T, and then S' = Q' K^T + Q K'^T as a second group.
RAPT_INLINE void start_scores(const Shared& shared, const Stage& q_stage, const Stage& k_stage,
                              int row, Rows::Scores& scores, Rows::Scores& moved) {
  const auto dot = [&](Rows::Scores& d, int q_part, int k_part, bool add) {
    gemm<kType, kConfig.head_dim>(d, Operand<kQTile, Over::columns>(shared.q(q_stage, q_part), row),
                                  Operand<kKTile, Over::columns>(shared.k(k_stage, k_part)), add);
  };
  ptx::wgmma_fence();
  dot(scores, kPrimal, kPrimal, false);
  ptx::wgmma_commit();
  if constexpr (kTangents.q) dot(moved, kTangent, kPrimal, false);
  if constexpr (kTangents.k) dot(moved, kPrimal, kTangent, kTangents.q);
  if constexpr (kTangents.q || kTangents.k) ptx::wgmma_commit();
}

/// O += P V and O' += P V' + W V, where W is in `moved`.
RAPT_INLINE void add_values(const Shared& shared, const Stage& stage, const Rows::Scores& scores,
                            const Rows::Scores& moved, Rows& rows) {
  const auto v = [&](int part) { return Operand<kVTile, Over::rows>(shared.v(stage, part)); };
  PackedFragment<kKeys> p;
  PackedFragment<kKeys> w;
  pack_fragment<kType>(scores, p.pairs);
  ptx::pin(p.pairs);
  if constexpr (kTangents.scores) {
    pack_fragment<kType>(moved, w.pairs);
    ptx::pin(w.pairs);
  }
  ptx::pin(rows.out);
  ptx::pin(rows.tangent);
  stage.wait_until_full();
  ptx::wgmma_fence();
  gemm<kType, kKeys>(rows.out, p, v(kPrimal), true);
  if constexpr (kTangents.v) gemm<kType, kKeys>(rows.tangent, p, v(kTangent), true);
  if constexpr (kTangents.scores) gemm<kType, kKeys>(rows.tangent, w, v(kPrimal), true);
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(rows.out);
  ptx::pin(rows.tangent);
  stage.release();
}

/// `warp` counts from the first consumer warp.
RAPT_INLINE void consume(const TangentParams& params, int warp) {
  Shared shared;
  for_each_work_tile(shared.work_pipeline, [&](const WorkTile& work_tile, int iterations) {
    Rows rows(params, work_tile, work_tile.tile * kConfig.queries() + warp * kWarpRows);
    Stage q_stage{};
    if (iterations > 0) q_stage = shared.q_pipeline.next_full();

#pragma unroll 1
    for (int left = iterations; left > 0; --left) {
      const Stage k_stage = shared.k_pipeline.next_full();
      Iteration iteration = k_stage.message<Iteration>();
      iteration.flags = ptx::uniform(iteration.flags);
      Rows::Scores scores = {};
      Rows::Scores moved = {};
      start_scores(shared, q_stage, k_stage, warp / 4 * kWarpgroupRows, scores, moved);
      const Rows::Rules rules = rows.rules_for(iteration);
      ptx::wgmma_wait<kTangents.q || kTangents.k ? 1 : 0>();
      ptx::pin(scores);
      rows.add_tile(rules, iteration, scores, moved, [&] {
        ptx::wgmma_wait<0>();
        ptx::pin(moved);
        k_stage.release();
        q_stage.release(left == 1);
      });
      add_values(shared, shared.v_pipeline.next(), scores, moved, rows);
    }
    rows.write({0, kConfig.value_dim}, shared.base + kMap.staging + warp * kStoreStaging.bytes());
  });
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), 1)
    rapt_hopper_tangent(const __grid_constant__ TangentParams params) {
  run_roles<kConfig.groups>(
      [&] {
        constexpr int kReaders = kConfig.groups.consumer_warps();
        const Shared shared;
        shared.work_pipeline.initialise(1, kReaders);
        shared.q_pipeline.initialise(kQParts, kReaders);
        shared.k_pipeline.initialise(kKParts, kReaders);
        shared.v_pipeline.initialise(kVParts, kReaders);
      },
      [&](int warp) {
        if (warp > 0) return;
        Shared shared;
        publish_work_tiles(shared.work_pipeline, params.schedule, false,
                           [&](const Stage& stage) { load_work_tile(params, shared, stage); });
      },
      [&](int warp) { consume(params, warp); });
}

}  // namespace rapt::cuda::hopper
