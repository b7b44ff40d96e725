// The warpgroup that computes S = Q K^T and its softmax, and passes P on through shared memory.
#pragma once

#include "cuda/families/latent/shared.cuh"
#include "cuda/kernels/tiles/scores.cuh"

namespace rapt::cuda::hopper::latent {

class Scorer {
 public:
  RAPT_INLINE Scorer(const LatentParams& params, int warp)
      : params_(params), warp_(warp), dropout_key_(load_dropout_key<kScores>(params.scores)) {}

  RAPT_INLINE void run() {
    for_each_work<Work>(shared_.work_pipeline, [&](const Work& work) { run_work_tile(work); });
  }

 private:
  using Scores = float[kKeys / 2];
  using Queries = PackedFragment<kHalf>;
  using Rules = ScoreRules<kScores, kKeys, false>;

  RAPT_INLINE void run_work_tile(const Work& work) {
    if constexpr (kConfig.fp8_kv) descale_ = work.descale(params_, 0) * work.descale(params_, 1);
    Queries queries{};
    if constexpr (kConfig.q_in_registers) read_queries(queries);
    OnlineSoftmax<kType> softmax;
    MaxScores<kScores> max_scores;
    bool has_previous = false;
    TileHeader tile{};
#pragma unroll 1
    do {
      Scores scores = {};
      tile = multiply(scores, queries, has_previous);
      PackedFragment<kKeys> probabilities;
      float factors[4] = {1, 1, 1, 1};  // Rescaled in place of the output, which is not here.
      with_rules(work, tile, scores, probabilities, [&] {
        max_scores.add(scores);
        softmax.next_tile(scores, probabilities.pairs, factors, params_.scores.scale_log2);
      });
      pass_on(probabilities, {factors[0], factors[2]}, (tile.flags & kLastTile) != 0);
      has_previous = true;
    } while ((tile.flags & kLastTile) == 0);
    start_both_summers();
    finish(work, softmax, max_scores);
  }

  RAPT_INLINE void read_queries(Queries& queries) {
    const Stage stage = shared_.k_pipeline.next_full();
    read_packed<kHalfTile>(queries.pairs, shared_.k(stage), warp_ * kWarpRows);
    ptx::fence_proxy_async();  // TMA may write here next.
    stage.release();
  }

  /// Lets a summer read the stage that was written last.
  RAPT_INLINE void start_summer(int half, bool condition = true) const {
    const auto& pipeline = shared_.probability_pipeline;
    shared_.signal(pipeline.before(pipeline.peek()), half).publish(condition);
  }

  RAPT_INLINE void start_both_summers() const {
    start_summer(0);
    start_summer(1);
  }

  /// Issues the part of Q K^T that starts at `kColumn`, once its keys are in `stage`.
  template <int kColumn, TileShape kTile>
  RAPT_INLINE void issue(Scores& scores, const Queries& queries, const Stage& stage,
                         u32 tile) const {
    constexpr int kDepth = clamp(kConfig.head_dim - kColumn, 0, kTile.columns);
    constexpr bool kBringsQueries = kColumn == kConfig.q_register_columns();
    stage.wait_until_full();
    // What cp.async wrote, wgmma sees only after this fence.
    if constexpr (kBringsQueries || !kConfig.by_tma) ptx::fence_proxy_async();
    ptx::wgmma_fence();
    const Operand<kTile, Over::columns> keys(tile);
    if constexpr (kColumn < kConfig.q_register_columns()) {
      gemm<kType, kDepth>(scores, queries, keys, false);
    } else {
      gemm<kType, kDepth>(
          scores,
          Operand<kQTile, Over::columns>(shared_.q(), 0, kColumn - kConfig.q_register_columns()),
          keys, kColumn > 0);
    }
    ptx::wgmma_commit();
  }

  /// S = Q K^T for the next tile. Meanwhile it starts the summers on the previous one.
  RAPT_INLINE TileHeader multiply(Scores& scores, Queries& queries, bool has_previous) {
    const Stage left = shared_.k_pipeline.next();
    const Stage right = shared_.k_pipeline.next();
    const Stage tail = shared_.tail_pipeline.next();
    if constexpr (kConfig.q_in_registers) ptx::pin(queries.pairs);
    issue<0, kHalfTile>(scores, queries, left, shared_.k(left));
    if constexpr (kSharesRows) start_summer(0, has_previous);
    const TileHeader tile = left.message<TileHeader>();
    issue<kHalf, kHalfTile>(scores, queries, right, shared_.k(right));
    if constexpr (!kSharesRows) {
      ptx::wgmma_wait<1>();
      start_summer(0, has_previous);
      left.release();
    }
    if constexpr (kHasTail) issue<2 * kHalf, kTailTile>(scores, queries, tail, shared_.tail(tail));
    start_summer(1, has_previous);
    ptx::wgmma_wait<0>();
    ptx::pin(scores);
    if constexpr (kConfig.q_in_registers) ptx::pin(queries.pairs);
    if constexpr (!kSharesRows) right.release();
    if constexpr (kHasTail) tail.release();
    shared_.q_pipeline.at(0).release((tile.flags & kLastTile) != 0);
    return tile;
  }

  /// Turns Q K^T into masked scores, calls `softmax()`, and applies dropout to its result.
  RAPT_INLINE void with_rules(const Work& work, const TileHeader& tile, Scores& scores,
                              PackedFragment<kKeys>& probabilities, auto softmax) const {
    const Sequence& sequence = work.work_tile.sequence;
    const auto scale_by = [&](float factor) {
#pragma unroll
      for (float& score : scores) score *= factor;
    };
    if constexpr (kConfig.fp8_kv) scale_by(descale_);
    if constexpr (kRowsAreHeads) {
      if constexpr (kScores.scaled) scale_by(params_.scores.rule.scale);
      if ((tile.flags & (kPartialByBand | kBadEntry)) != 0 || tile.rows == 0) {
        const int query = own_rows(work).query;
        const Range seen = sequence.keys_of_all({query, query + 1});
        const Range columns{seen.begin - tile.first, min(seen.end - tile.first, tile.rows)};
        keep_columns(scores, kListed ? Range{0, tile.rows} : columns);
        if (kListed && (tile.flags & kBadEntry) != 0) scale_by(kNan);
      }
      softmax();
    } else if (tile.rows == 0) {  // The rules would read the bias of a key that does not exist.
      keep_columns(scores, {});
      softmax();
    } else {
      const Rows rows = own_rows(work);
      const Rules rules(params_.scores, sequence, rows.head, rows.query, tile.first, tile.flags,
                        dropout_key_);
      rules.apply(scores);
      softmax();
      rules.drop(probabilities.pairs);
    }
  }

  RAPT_INLINE void pass_on(const PackedFragment<kKeys>& probabilities, float2 factors, bool last) {
    const Stage stage = shared_.probability_pipeline.next_empty();
    write_packed<kProbabilityTile>(probabilities.pairs, shared_.probabilities(stage),
                                   warp_ * kWarpRows);
    shared_.own_factors(stage) = factors;
    stage.message<int>() = last;
  }

  RAPT_INLINE void finish(const Work& work, const OnlineSoftmax<kType>& softmax,
                          const MaxScores<kScores>& max_scores) {
    const ScoreParams& scores = params_.scores;
    const Sequence& sequence = work.work_tile.sequence;
    const Rows rows = own_rows(work);
    const int lane = ptx::lane_here();
    Totals totals{softmax.totals_by_parity(lane % 2, scores.scale_log2), work.targets[warp_].sink};
    const int row = lane_row(lane) + 8 * (lane % 2);
    if (kRowsAreHeads && scores.sinks.present && sequence.index >= 0 && row < rows.count())
      totals.sink = sink_of(scores, rows.head + row);
    const Stage stage = shared_.probability_pipeline.next_empty();
    shared_.own_totals(stage) = totals;
    start_both_summers();

#pragma unroll
    for (int half = 0; kScores.max_scores && half < 2; ++half) {
      const Rows own = work.rows.from(warp_ * kWarpRows + lane_row(lane) + 8 * half);
      max_scores.write_row(params_.max_scores, scores, sequence, own.head, own.query, half,
                           own.exists(), false, max_scores.unit_of(scores));
    }
  }

  [[nodiscard]] RAPT_INLINE Rows own_rows(const Work& work) const {
    return work.rows.from(warp_ * kWarpRows);
  }

  const LatentParams& params_;
  int warp_;
  u64 dropout_key_;
  float descale_ = 1;  ///< Of Q K^T.
  Shared shared_;
};

}  // namespace rapt::cuda::hopper::latent
