// What both kernels of the chunked backward pass are built on: a persistent GEMM.
//
// One producer warp takes work tiles from a counter, tells the consumers of each in a message, and
// streams its operands by TMA. Each of two consumer warpgroups has 64 rows of the result. A stage
// holds each consumer's part of A, and then B, which they share.
#pragma once

#include "cuda/families/wide/chunk_config.hpp"
#include "cuda/kernels/hopper/tile.cuh"

namespace rapt::cuda::hopper {

/// The sequence, query head and tile of queries of a strip.
RAPT_INLINE WorkTile queries_of(const ChunkParams& params, Chunk::Tile tile) {
  u32 index = tile.unit;
  const int kv_head = divmod(index, params.kv_heads);
  WorkTile queries{params.chunk.shape};
  queries.sequence.index = index;
  queries.sequence.batch.inner = divmod(index, params.inner);
  queries.sequence.batch.outer = index;
  u32 strip = tile.strip;
  queries.head = kv_head * params.group + divmod(strip, params.group);
  queries.tile = strip;
  return queries;
}

/// `TileFlags`. Neither kernel touches the slot of an empty tile.
template <ScoreOptions kScores>
RAPT_INLINE u32 classify(const ChunkParams& params, const WorkTile& queries, int key_tile) {
  return tile_source<kScores>(params.scores)
      .classify(queries.sequence, queries.head, tile_range(queries.tile, Chunk::kSide),
                tile_range(key_tile, Chunk::kSide));
}

template <auto kConfig, class Message>
class ChunkPipeline {
 public:
  /// The producer calls `load(pipeline, index)` for each index that it takes below `work_tiles`,
  /// and each consumer warp `consume(pipeline, message, warp)` for each message that was sent.
  template <class Load, class Consume>
  static RAPT_INLINE void run(const ChunkParams& params, u32 work_tiles, Load load,
                              Consume consume) {
    run_roles<ChunkConfig::groups>(
        [&] {
          const ChunkPipeline pipeline;
          pipeline.messages_.initialise(1, ChunkConfig::groups.consumer_warps());
          pipeline.operands_.initialise(1, ChunkConfig::groups.consumer_warps());
        },
        [&](int warp) {
          if (warp > 0) return;
          ChunkPipeline pipeline;
#pragma unroll 1
          for (u32 i = take(params, work_tiles); i < work_tiles; i = take(params, work_tiles)) {
            load(pipeline, i);
          }
          pipeline.post([](Envelope& envelope) { envelope.is_work = false; });
        },
        [&](int warp) {
          ChunkPipeline pipeline;
          for_each_message<Envelope>(pipeline.messages_, [&](const Envelope& envelope) {
            if (!ptx::any(envelope.is_work)) return false;
            consume(pipeline, envelope.message, warp);
            return true;
          });
        });
  }

  RAPT_INLINE void send(const Message& message) {
    post([&](Envelope& envelope) { envelope = {message, true}; });
  }

  /// One lane calls `load(a, b, barrier)` for the next stage, whose B has this shape.
  template <TileShape kB, class Load>
  RAPT_INLINE void fill(Load load) {
    const Stage stage = operands_.next_empty();
    in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(stage.full(), kABytes + kB.bytes());
      load(buffers_(stage), buffers_(stage) + kABytes, stage.full());
    });
  }

  /// Adds the products of the next `steps` stages to `acc`.
  template <Over kAOver, TileShape kB, Over kBOver, int kCount>
  RAPT_INLINE void multiply(float (&acc)[kCount], int steps, int warp) {
    constexpr TileShape kA{kWarpgroupRows, ChunkConfig::kDepth};
    ptx::pin(acc);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Stage stage = operands_.next_full();
      ptx::wgmma_fence();
      gemm<kConfig.scores.type, ChunkConfig::kDepth>(
          acc, Operand<kA, kAOver>(buffers_(stage) + warp / 4 * ChunkConfig::kConsumerBytes),
          Operand<kB, kBOver>(buffers_(stage) + kABytes), true);
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      operands_.before(stage).release(step > 0);
    }
    ptx::wgmma_wait<0>();
    ptx::pin(acc);
    operands_.before(operands_.peek()).release(steps > 0);
  }

  [[nodiscard]] RAPT_INLINE u32 staging(int warp) const {
    return base_ + kMap.staging + warp * kStoreStaging.bytes();
  }

 private:
  struct Envelope {
    Message message;
    bool is_work;
  };
  static_assert(sizeof(Envelope) <= ChunkConfig::kMessageBytes);
  static constexpr auto kMap = kConfig.shared_map();
  static constexpr int kABytes = ChunkConfig::groups.consumers * ChunkConfig::kConsumerBytes;

  /// Every CTA takes one index too many, and the last of those wraps the counter around to 0.
  static RAPT_INLINE u32 take(const ChunkParams& params, u32 work_tiles) {
    u32 index = 0;
    if (ptx::lane() == 0)
      index = atomicInc(reinterpret_cast<u32*>(params.tile_counter), work_tiles + gridDim.x - 1);
    return ptx::uniform(index);
  }

  template <class Write>
  RAPT_INLINE void post(Write write) {
    const Stage stage = messages_.next_empty();
    in_one_lane([&] { write(stage.message<Envelope>()); });
    stage.publish();
  }

  u32 base_ = ptx::dynamic_shared();
  Pipeline<ChunkConfig::kWorkStages, ChunkConfig::kMessageBytes> messages_{base_ +
                                                                           kMap.work_pipeline};
  Pipeline<kConfig.stages> operands_{base_ + kMap.pipeline};
  Buffers<kMap.operands, kConfig.stage_bytes()> buffers_{base_};
};

}  // namespace rapt::cuda::hopper
