// A consumer warpgroup: its side of the pipelines and of ping-pong, S = Q K^T, masking and the
// epilogue. mainloop.cuh and mainloop_fp8.cuh arrange these pieces.
#pragma once

#include "cuda/families/hopper/forward/shared.cuh"
#include "cuda/kernels/tiles/scores.cuh"
#include "cuda/kernels/tiles/split_result.cuh"

namespace rapt::cuda::hopper {

using Scores = float[kKeys / 2];
using Output = float[kConfig.value_dim / 2];

/// The consumer applies mask bits itself, since the scheduler has already found their address.
using Rules =
    ScoreRules<without_mask(kScores), kKeys, false, kScores.mask,
               /*kSpareFragment=*/!kSparse && kConsumers <= 2 && kConfig.value_dim <= 128>;
using MaskFragment = FragmentBits<kKeys, false>;

/// A warp's `WarpWork`, with what every iteration needs of it in uniform registers.
struct WarpState {
  const ScoreParams& params;
  const WorkDescriptor& work_tile;
  const WarpWork& work;
  Range iterations;
  Range full;  ///< Iterations that need no masking, and no `descale` unless all do.
  int head;
  int row;
  float scale_log2;
  Rules::Program program{params, work_tile.sequence, head, row};
};

class Consumer {
 public:
  /// `warp` counts from the first consumer warp.
  RAPT_INLINE Consumer(const ForwardParams& params, int warp)
      : params_(params), warp_(warp), dropout_key_(load_dropout_key<kScores>(params.scores)) {
    if (index() == kConsumers - 1) end_gemms();
  }

  /// A work tile of n iterations takes n + 1 rounds of ping-pong. A consumer skips the iterations
  /// before and after its own, but keeps its place in the rotation.
  template <class Mainloop>
  RAPT_INLINE void run() {
    shared_.for_each_work_tile([&](const WorkDescriptor& work_tile) {
      const WarpWork& work = work_tile.warps[warp_];
      const Range iterations = uniform(work_tile.iterations);
      const Range own = uniform(work.iterations);
      if (own.empty()) return write_zeros(work_tile, iterations.size());
      const float descale = kConfig.descales() ? ptx::uniform(work_tile.descale) : 1;
      const WarpState state{
          .params = params_.scores,
          .work_tile = work_tile,
          .work = work,
          .iterations = own,
          .full = !kWalks && (kScores.scaled || descale == 1) ? uniform(work.full) : Range{},
          .head = ptx::uniform(work.head),
          .row = ptx::uniform(work.row),
          .scale_log2 = kConfig.descales() ? ptx::uniform(work.targets.scale_log2)
                                           : params_.scores.scale_log2};
      q_stage_ = shared_.q_pipeline.next_full();
      skip(own.begin - iterations.begin);
      Mainloop(*this, state).run();
      skip(ptx::uniform(work_tile.iterations.end - work.iterations.end));
    });
  }

  // Ping-pong: consumers issue their GEMMs in rotation, so that one's softmax overlaps the others'
  // GEMMs. Each waits on its own named barrier, and arrives on the next one's when it has issued.

  RAPT_INLINE void begin_gemms() const {
    // Gathered tiles were written by ordinary stores, which wgmma sees only after this fence.
    if constexpr (kConfig.gathers()) ptx::fence_proxy_async();
    wait_for_ping_pong();
    ptx::wgmma_fence();
  }

  RAPT_INLINE void end_gemms() const {
    const int next = static_cast<u32>(index() + 1) % kConsumers;
    if constexpr (kConfig.ping_pong) ptx::bar_arrive(kPingPongBarrier + next, kPingPongThreads);
  }

  /// For the last P V. Waits for its stage of V, and returns it.
  RAPT_INLINE Stage begin_last_gemm() const {
    if constexpr (!kReleasesQEarly) q_stage_.release();
    values().wait_until_full();
    begin_gemms();
    return values();
  }

  /// Waits for an iteration's tile of K, and says which it is.
  RAPT_INLINE IterationMessage next_keys(const WarpState& state, int iteration) {
    k_stage_ = shared_.k_pipeline.next_full();
    if constexpr (kWalks) return k_stage_.message<IterationMessage[kConsumers]>()[index()];
    if constexpr (kSparse) return k_stage_.message<IterationMessage>();
    return {first_key_of(iteration), state.full.contains(iteration) ? 0 : u32{kPartialByBand}};
  }

  /// Only without a mask are the keys known ahead.
  [[nodiscard]] RAPT_INLINE int first_key_of(int iteration) const {
    return params_.order.tile_of(iteration) * kKeys;
  }

  /// The stage of V for those keys.
  [[nodiscard]] RAPT_INLINE Stage values() const { return shared_.v_stage_of(k_stage_); }

  RAPT_INLINE void issue_qk(Scores& scores) const {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i] = 0;
    gemm<kScores.type, kConfig.head_dim>(
        scores, Operand<kQTile, Over::columns>(shared_.q(q_stage_, index())),
        Operand<kKTile, Over::columns>(shared_.k(k_stage_)), false);
    ptx::wgmma_commit();
  }

  template <int kLaterGemms>
  RAPT_INLINE void wait_qk(Scores& scores, bool last) const {
    ptx::wgmma_wait<kLaterGemms>();
    ptx::pin(scores);
    k_stage_.release();
    if constexpr (kReleasesQEarly) q_stage_.release(last);
  }

  /// `program` is the state's, `at(key)`.
  [[nodiscard]] RAPT_INLINE Rules rules(const WarpState& state, int key,
                                        const Rules::Program& program, u32 flags = 0) const {
    return {state.params, state.work_tile.sequence, state.head, state.row, key, flags, dropout_key_,
            program};
  }

  /// Not to `adjust` scores with.
  [[nodiscard]] RAPT_INLINE Rules masking_rules(const WarpState& state, int key,
                                                u32 flags = 0) const {
    return rules(state, key, state.program, flags);
  }

  /// Starts to load an iteration's mask bits, if there is a mask.
  [[nodiscard]] RAPT_INLINE MaskFragment visible(const WarpState& state,
                                                 const IterationMessage& tile) const {
    MaskFragment bits;
    if constexpr (kWalks) {
      bits.fetch(0, 0, [&](u32 /*block_row*/, u32 block_column, int word) {
        const u32 own = block_column < SparseMask::kTileBlocks ? tile.tiles[0] : tile.tiles[1];
        return ptx::ld_global(params_.scores.sparse_mask.block_in(own, warp_, block_column) + word);
      });
    } else if constexpr (kScores.mask == kMaskBits) {
      const u32 last = (static_cast<u32>(params_.scores.mask.shape.columns) - 1) / kBlockSide;
      bits.fetch(0, tile.key, [&](int /*block_row*/, u32 block_column, int word) {
        return ptx::ld_global(static_cast<const u32*>(state.work.mask) +
                              (min(block_column, last) * kBlockWords + word));
      });
    }
    return bits;
  }

  RAPT_INLINE void apply_mask(const WarpState& state, IterationMessage tile,
                              const MaskFragment& visible, Scores& scores) const {
    if constexpr (kWalks) {
      tile.flags = ptx::uniform(tile.flags);
      if (tile.flags == 0) return;
      if ((tile.flags & kPartialByMask) != 0) visible.apply_mask(scores);
    } else if constexpr (kSparse) {
      tile.flags = flags_of_consumer(ptx::uniform(tile.flags), index());
      // An empty tile between two of the consumer's own is computed, and masked entirely.
      if (tile.flags == 0) tile.flags = kPartialByBand | kPartialByMask;
      if ((tile.flags & kPartialByMask) != 0) visible.apply_mask(scores);
    }
    masking_rules(state, tile.key, tile.flags).apply_mask(scores);
  }

  /// Turns Q K^T into scores, not yet masked.
  RAPT_INLINE void adjust(const Rules& rules, Scores& scores, float descale) {
    if (kConfig.descales() && (kScores.scaled || ptx::any(descale != 1))) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) scores[i] *= descale;
    }
    Stage stage{};
    if constexpr (kTiledBias) stage = shared_.bias_pipeline.next_full();
    rules.adjust(scores, {kBiasTile, shared_.bias(stage, index()), warp_ % 4 * kWarpRows, 0},
                 [](int, float, int) {});
    if constexpr (kTiledBias) stage.release();
  }

  /// The first Q K^T, which has no P V to go with it. Ends by calling `softmax(scores, rules)`.
  template <class Softmax>
  RAPT_INLINE void prologue(const WarpState& state, Softmax softmax) {
    Scores scores;
    const IterationMessage tile = next_keys(state, state.iterations.begin);
    const Rules::Program program = state.program.at(tile.key);
    begin_gemms();
    issue_qk(scores);
    end_gemms();
    const MaskFragment bits = visible(state, tile);
    const Rules first = rules(state, tile.key, program);
    wait_qk<0>(scores, state.iterations.size() == 1);
    adjust(first, scores, state.work_tile.descale);
    apply_mask(state, tile, bits, scores);
    softmax(scores, first);
  }

  RAPT_INLINE void write_max_scores(const WorkDescriptor& work_tile,
                                    const MaxScores<kScores>& max_scores) const {
    const WarpWork& work = work_tile.warps[warp_];
    const float unit = kConfig.descales() ? score_unit(work.targets.scale_log2)
                                          : MaxScores<kScores>::unit_of(params_.scores);
    max_scores.write(params_.max_scores, params_.scores, work_tile.sequence, work.head, work.row,
                     unit);
  }

  /// `finish_output()` waits for the last P V, and is called as late as possible.
  template <class Softmax, class FinishOutput>
  RAPT_INLINE void epilogue(const WorkDescriptor& work_tile, const Softmax& softmax, Output& out,
                            FinishOutput finish_output) const {
    const RowTargets& targets = work_tile.warps[warp_].targets;
    const bool unsplit = !kConfig.splits() || work_tile.split < 0;
    const RowWriter<kOutType> writer(params_.results, targets, kConfig.value_dim, softmax, unsplit);
    finish_output();
    if (ptx::any(unsplit)) return writer.write(out, staging());
    SplitResult(params_.last_wave, kConfig.value_dim, work_tile.split * 4 * kConsumers + warp_)
        .write(targets, out, softmax);
  }

  /// This warp's buffer for the epilogue. Until then the softmax keeps values in it.
  [[nodiscard]] RAPT_INLINE u32 staging() const {
    return shared_.base + kMap.staging + warp_ * kStoreStaging.bytes();
  }

 private:
  static constexpr int kPingPongThreads = 2 * ptx::kWarpgroupThreads;
  /// With a second stage, the next work tile's Q need not wait for this one's last Q K^T.
  static constexpr bool kReleasesQEarly = kConfig.q_stages == 1;

  [[nodiscard]] RAPT_INLINE int index() const { return warp_ / 4; }

  RAPT_INLINE void wait_for_ping_pong() const {
    if constexpr (kConfig.ping_pong) ptx::bar_sync(kPingPongBarrier + index(), kPingPongThreads);
  }

  RAPT_INLINE void skip(int iterations) {
#pragma unroll 1
    for (; iterations > 0; --iterations) {
      const Stage k_stage = shared_.k_pipeline.next_full();
      k_stage.release();
      wait_for_ping_pong();
      end_gemms();
      shared_.v_stage_of(k_stage).wait_until_full();
      shared_.v_stage_of(k_stage).release();
      if constexpr (kTiledBias) shared_.bias_pipeline.next_full().release();
    }
  }

  RAPT_INLINE void write_zeros(const WorkDescriptor& work_tile, int iterations) {
    if (iterations > 0) {
      shared_.q_pipeline.next_full().release();
      skip(iterations);
      wait_for_ping_pong();
      end_gemms();
    }
    if (ptx::any(work_tile.warps[warp_].targets.rows <= 0 && work_tile.split < 0)) return;
    write_max_scores(work_tile, {});
    Output zeros = {};
    epilogue(work_tile, OnlineSoftmax<kOutType>{}, zeros, [] {});
  }

  const ForwardParams& params_;
  int warp_;
  u64 dropout_key_;
  Shared shared_;
  Stage q_stage_{};
  Stage k_stage_{};
};

}  // namespace rapt::cuda::hopper
