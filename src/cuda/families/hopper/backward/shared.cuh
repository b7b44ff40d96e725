// The backward kernel's view of its shared memory.
#pragma once

#include "cuda/families/hopper/backward/config.hpp"
#include "cuda/kernels/hopper/pipeline.cuh"
#include "cuda/kernels/tiles/ordered_sum.cuh"

namespace rapt::cuda::hopper {

enum NamedBarrier : int {
  kAllConsumers = 1,
  kOneConsumer = 2,  ///< One for each consumer.
  kMayClaim = 5,     ///< One for each producer, at which it waits for its twin.
  kMayLoad = 7,      ///< Likewise.
};

/// What a step needs. The low bits are the `TileFlags` of each consumer in turn.
struct StepFlags {
  enum : u32 { kExists = 1U << 28, kShifted = 1U << 29, kFirst = 1U << 30, kLast = 1U << 31 };

  u32 bits = 0;

  static RAPT_INLINE StepFlags with(u32 tile_flags, bool shifted, SumOrder turn) {
    return {kExists | tile_flags | (shifted ? kShifted : 0) | (turn.first() ? kFirst : 0) |
            (turn.last() ? kLast : 0)};
  }

  [[nodiscard]] RAPT_INLINE u32 of(int consumer) const { return bits >> kTileFlagBits * consumer; }
  [[nodiscard]] RAPT_INLINE bool visible(int consumer) const {
    return (of(consumer) & kVisible) != 0;
  }
  /// Whether any of its queries has a shift.
  [[nodiscard]] RAPT_INLINE bool shifted() const { return (bits & kShifted) != 0; }
  // As in its `SumOrder`.
  [[nodiscard]] RAPT_INLINE bool first() const { return (bits & kFirst) != 0; }
  [[nodiscard]] RAPT_INLINE bool last() const { return (bits & kLast) != 0; }
};

/// What the producer says of a step. It outlasts the step's tiles, until its dQ is done. One
/// without flags dismisses the writers.
struct alignas(16) QueryStep {
  int query;   ///< The tile's first.
  int number;  ///< Of the tile's record and its sum of dQ.
  int head;
  SumOrder turn;
  BatchIndex batch;
  Range rows;  ///< The sequence's queries within their tensor.
  StepFlags flags;
  u32 padding[3] = {};  ///< NVRTC 13.0 would copy unnamed padding byte by byte.
};

/// How many of each the block has loaded. The producers share it.
struct alignas(8) LoadCounts {
  u32 keys = 0;
  u32 steps = 0;
};

/// The slot of a ring that follows `count` earlier ones.
template <int kStages, int kMessageBytes>
RAPT_INLINE Stage use_of(const Pipeline<kStages, kMessageBytes>& pipeline, u32 count) {
  return pipeline.at(count % kStages, count / kStages % 2);
}

/// The same slot twice, where dO has no ring of its own.
struct StepStages {
  Stage q;
  Stage dout;
};

template <BackwardConfig kConfig>
struct BackwardShared {
  static constexpr auto kMap = kConfig.shared_map();
  static constexpr TileShape kK = kConfig.k_tile();
  static constexpr TileShape kV = kConfig.v_tile();
  static constexpr TileShape kQ = kConfig.q_tile();
  static constexpr TileShape kDout = kConfig.dout_tile();
  static constexpr TileShape kBias = kConfig.bias_tile();
  static constexpr TileShape kDs = kConfig.ds_tile();
  static_assert(sizeof(QueryStep) == BackwardConfig::kNoteBytes &&
                kConfig.iteration_stages + 3 <= BackwardConfig::kStepNotes);

  u32 base = ptx::dynamic_shared();
  Pipeline<BackwardConfig::kWorkStages, kWorkTileBytes> work_pipeline{base + kMap.work_pipeline};
  Pipeline<BackwardConfig::kStepNotes, sizeof(QueryStep)> note_pipeline{base + kMap.note_pipeline};
  Pipeline<kConfig.kv_stages> k_pipeline{base + kMap.k_pipeline};
  Pipeline<kConfig.kv_stages> v_pipeline{base + kMap.v_pipeline};
  Pipeline<kConfig.iteration_stages> iteration_pipeline{base + kMap.iteration_pipeline};
  Pipeline<kConfig.dout_stages> dout_pipeline{base + kMap.dout_pipeline};
  Pipeline<kConfig.ds_stages> ds_pipeline{base + kMap.ds_pipeline};
  Pipeline<BackwardConfig::kDqBuffers> ready_pipeline{base + kMap.ready_pipeline};
  Pipeline<kConfig.piece_stages()> piece_pipeline{base + kMap.piece_pipeline};

  RAPT_INLINE void initialise() const {
    constexpr int kWarps = kConfig.groups.consumer_warps();
    work_pipeline.initialise(1, kWarps);
    note_pipeline.initialise(1, 1);
    k_pipeline.initialise(1, kWarps);
    v_pipeline.initialise(1, kWarps);
    iteration_pipeline.initialise(1, kWarps);
    dout_pipeline.initialise(1, kWarps);
    ds_pipeline.initialise(kWarps, kWarps);
    ready_pipeline.initialise(1, 1);
    piece_pipeline.initialise(4, 1);
    load_counts() = {};
  }

  /// `count` is the number of the block's steps before this one, here and below.
  [[nodiscard]] RAPT_INLINE StepStages step(u32 count) const {
    const Stage stage = use_of(iteration_pipeline, count);
    if constexpr (kConfig.joint()) {
      return {stage, stage};
    } else {
      return {stage, use_of(dout_pipeline, count)};
    }
  }

  RAPT_INLINE u32 k(Stage stage) const { return at<kMap.k, kK.bytes()>(stage); }
  RAPT_INLINE u32 v(Stage stage) const { return at<kMap.v, kV.bytes()>(stage); }
  RAPT_INLINE u32 q(Stage stage) const { return at<kMap.q, kQ.bytes()>(stage); }
  RAPT_INLINE u32 dout(Stage stage) const { return at<kMap.dout, kDout.bytes()>(stage); }
  RAPT_INLINE u32 bias(Stage stage) const { return at<kMap.bias, kBias.bytes()>(stage); }
  RAPT_INLINE u32 record(Stage stage) const {
    return at<kMap.records, sizeof(LseDeltaTile)>(stage);
  }
  RAPT_INLINE u32 terms(Stage stage) const { return at<kMap.terms, kConfig.terms_bytes()>(stage); }
  RAPT_INLINE u32 dq(Stage stage) const { return at<kMap.dq, kConfig.dq_buffer_bytes()>(stage); }
  RAPT_INLINE u32 ds(Stage stage) const { return at<kMap.ds, kDs.bytes()>(stage); }

  RAPT_INLINE const LseDeltaTile& record_in(Stage stage) const {
    return ptx::shared_object<const LseDeltaTile>(record(stage));
  }

  RAPT_INLINE LoadCounts& load_counts() const {
    return ptx::shared_object<LoadCounts>(base + kMap.load_counts);
  }

  RAPT_INLINE QueryStep& note(u32 count) const {
    return use_of(note_pipeline, count).template message<QueryStep>();
  }

 private:
  template <u32 kStart, u32 kBytes>
  RAPT_INLINE u32 at(Stage stage) const {
    return base + kStart + stage.index * kBytes;
  }
};

}  // namespace rapt::cuda::hopper
