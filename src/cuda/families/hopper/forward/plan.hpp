// The plan and launches of the Hopper forward kernel, with the kernels that even out its last wave.
#pragma once

#include "cuda/attention/split_kv.hpp"
#include "cuda/attention/tiled_forward.hpp"
#include "cuda/families/hopper/forward/config.hpp"
#include "cuda/families/hopper/forward/fp8_fallback.hpp"

namespace rapt::cuda::hopper {

/// Empty for the few problems with fp8 queries that the kernel does not take. If its `value_dim` is
/// half the output's, the kernel is launched twice. `takes_all` is false if the short-sequence or
/// the decode kernel takes some of the sequences.
std::optional<ForwardConfig> forward_config(const Problem& problem, const DeviceLimits& limits,
                                            bool takes_all);

struct ForwardPass : TiledForward<ForwardConfig> {
  ForwardPass(const ForwardConfig& config, const Request& request)
      : TiledForward(config, request, /*packs_gqa=*/true),
        splits{.value_dim = config.value_dim, .tile_warps = work.tile_rows / LastWave::kWarpRows} {
    const Problem& problem = request.problem;
    if (config.fp8_gemms()) fallback.emplace(request);
    if (config.splits()) splits.last_wave = plan_last_wave(problem, request.limits, grid, work);
    if (config.splits_varlen)
      splits.varlen = plan_varlen_splits(problem, request.limits, grid, work);
    if (config.reads_lengths) {
      work.schedule.heads = problem.kv_heads;
      work.table_entries = 0;
      work.dynamic = false;
    }
    column_blocks = padded_columns(problem.value_dim) / config.value_dim;
    // The first iteration computes the row maximum anyway, so it had best take a partial tile in
    // which every row sees a key: the last. But a maximum over so few keys is often too low for
    // float16.
    if (problem.band.left != Band::kOpen || (problem.mask && problem.type != Scalar::float16)) {
      order.reverse = -1;
    }
    // Rising scores would defeat the speculation, and rescale O again and again.
    if (problem.band.right != Band::kOpen && reads_keys(problem)) order.reverse = -1;
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): `Offer` knows the exact type.
  void launch(const ForwardCall& forward) const {
    Call& call = forward.call;
    std::optional<Fp8Fallback::Buffers> second;
    if (fallback) second = fallback->prepare(forward);
    const SplitKv own = splits.with_buffers(call);
    ForwardParams params{};
    params.last_wave = own.last_wave;
    params.order = order;
    params.schedule = own.last_wave.sorted() ? sort_last_wave(forward, params.last_wave)
                                             : schedule(forward, own.varlen);
    if (fallback && second) params.norms = fallback->measure(forward, *second);
    TiledForward::launch(forward, params);
    // fp8 is never split: see `ForwardConfig::splits`.
    if (fallback && second) fallback->redo(forward, *second, order);
    own.combine(call, forward.problem.type, params.results);
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method)
  void describe(std::ostream& text, const Problem& problem) const {
    TiledForward::describe(text, problem);
    splits.describe(text);
    if (splits.last_wave.sorted())
      text << "; the last " << splits.last_wave.work_tiles << " work tile(s) longest first";
    if (fallback) text << "; heads whose |q| |k| is too large for fp8 GEMMs are redone in bfloat16";
  }

  SplitKv splits;
  KeyOrder order;
  std::optional<Fp8Fallback> fallback;

 private:
  /// Launches the kernel that fills in `sorted.order`, and clears the schedule's counter.
  Schedule sort_last_wave(const ForwardCall& forward, LastWave& sorted) const {
    forward.inputs.stage_bias_for(kernel);
    Schedule result = work.schedule;
    result.shape = Schedules(forward).common_sequence();
    result.tile_counter = forward.call.take<int>(1);
    sorted.order = forward.call.take<int>(sorted.work_tiles);
    const ScoreParams& scores = forward.inputs.scores();
    using enum SortLastWaveConfig::Lengths;
    forward.call.launch(SortLastWaveConfig{forward.problem.sparse_mask ? kOfRows : kSampled},
                        SortLastWaveParams{.schedule = result,
                                           .last_wave = sorted,
                                           .block_mask = scores.block_mask,
                                           .sparse_mask = scores.sparse_mask,
                                           .warpgroups = work.tile_rows / kWarpgroupRows,
                                           .group = forward.problem.group(),
                                           .blocks = work.blocks},
                        1);
    return result;
  }
};

}  // namespace rapt::cuda::hopper
