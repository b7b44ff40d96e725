// The plan and launches of a backward pass whose main kernel takes tiles of keys.
#pragma once

#include <array>
#include <optional>

#include "cuda/attention/schedules.hpp"
#include "cuda/attention/sum_parts.hpp"
#include "cuda/plan/backward.hpp"
#include "cuda/plan/grid.hpp"

namespace rapt::cuda {

template <class Config, class BiasConfig>
struct TiledBackward : BackwardWork {
  struct BiasGradient : BiasGradientPlan {
    BiasConfig kernel;
  };

  /// `bias_config(which)` configures the gradient kernel of a bias, or with `kNoTiledBias` that of
  /// a captured tensor.
  TiledBackward(const Config& config, const Request& request, const auto& bias_config)
      : kernel(config), short_limits(request.taken.value_or(Subset{}).lengths) {
    const Problem& problem = request.problem;
    const DeviceLimits& limits = request.limits;
    constexpr bool kSumsOverBlocks = requires { config.dq_floats(); };
    const Grid grid = grid_of(config, limits);
    const int ways = kSumsOverBlocks
                         ? backward_splits(problem, config.queries(), config.keys(), grid.resident)
                         : 1;
    static_cast<BackwardWork&>(*this) =
        plan_backward_work(problem, limits, config.scores, config.keys(), ways, grid);
    if constexpr (kSumsOverBlocks) {
      kernel.split = splits > 1;
      dq_counters = config.dq_counters();
      dq_floats = problem.k.rows > config.keys() ? config.dq_floats() : 0;
    }
    for (int which = 0; which < 2; ++which) {
      const auto& spec = problem.bias.at(which);
      if (!spec || !spec->gradient) continue;
      const BiasConfig tiles = bias_config(which);
      bias.at(which) = {plan_bias_gradient(problem, spec->shape, tiles.queries(), tiles.keys(),
                                           grid_of(tiles, limits)),
                        tiles};
    }
    for (int which = 0; which < kMaxCaptured; ++which) {
      if (!problem.differentiates(which)) continue;
      BiasConfig tiles = bias_config(kNoTiledBias);
      tiles.variable = which;
      captured.at(which) = {
          plan_captured_gradient(problem, tiles.queries(), tiles.keys(), grid_of(tiles, limits)),
          tiles};
    }
  }

  void launch(const BackwardCall& backward) const { Launches(*this, backward).run(); }

  void describe(std::ostream& text, const Problem& problem) const {
    describe_kernel(text, "backward", kernel, work.blocks);
    if (dv_kernel) {
      text << (dq_kernel ? "; dQ and dV have launches of their own"
                         : "; dV has a launch of its own")
           << ", since the heads are wide";
    }
    if (column_blocks > 1) text << "; " << column_blocks << " blocks of columns";
    if (splits > 1) text << "; queries split " << splits << " ways to fill the GPU";
    if (late_tiles.blocks > 0) text << "; dO . O is prepared beside it";
    if (problem.deterministic) text << "; sums are in a fixed order";
    for (const auto& each : bias) {
      if (each) describe_kernel(text, "bias gradient", each->kernel, each->blocks);
    }
    for (const auto& each : captured) {
      if (each) describe_kernel(text, "per-head gradient", each->kernel, each->blocks);
    }
  }

  Config kernel;                    ///< Makes dK, and dV and dQ unless those below do.
  std::optional<Config> dv_kernel;  ///< With the same work.
  std::optional<Config> dq_kernel;
  std::array<std::optional<BiasGradient>, 2> bias;
  std::array<std::optional<BiasGradient>, kMaxCaptured> captured;
  LengthLimits short_limits;

 private:
  class Launches;
};

template <class Config, class BiasConfig>
class TiledBackward<Config, BiasConfig>::Launches {
 public:
  Launches(const TiledBackward& plan, const BackwardCall& backward)
      : plan_(plan),
        backward_(backward),
        sums_{.lse_delta = call_.take<LseDeltaTile>(query_tiles()),
              .lse_operands =
                  plan.lse_operands ? call_.take<LseDeltaOperand>(query_tiles()) : nullptr,
              .dq = {call_.take<float>(query_tiles() * plan.dq_floats),
                     call_.take<int>(query_tiles() * plan.dq_counters), plan.query_tiles},
              .dq_out = gradients_.dq,
              .dk_out = gradients_.dk,
              .dv_out = gradients_.dv,
              .inv_scale_log2 = 1 / (problem_.score.scale * kLog2E),
              .group = problem_.group(),
              .splits = plan.splits,
              .repeatable = problem_.deterministic,
              .heads_outermost = problem_.band.left != Band::kOpen && plan.splits == 1} {}

  void run() {
    inputs_.stage_bias_for(plan_.kernel);
    Schedules schedules(backward_, plan_.short_limits);
    const auto sides = schedules.of_both(
        plan_.prepare_work, plan_.work,
        plan_.bias[0] || plan_.bias[1] || problem_.differentiates_captured(), gradients_);
    const PrepareParams prepared = prepare(sides.queries);
    counters_ = prepared.counters;
    launch_over_keys(plan_.kernel, sides.keys);
    if (plan_.dv_kernel) launch_over_keys(*plan_.dv_kernel, sides.keys);
    if (plan_.dq_kernel) {
      auto params = gradient_params<BackwardParams>(*plan_.dq_kernel);
      params.schedule = schedules.of_queries(plan_.dq_work, gradients_.dq);
      call_.launch(*plan_.dq_kernel, params, plan_.dq_work.blocks);
    }

    const auto work_of = [&](const BiasGradient& bias) {
      BiasGradientWork work = bias.work;
      work.shape = schedules.common_sequence();
      work.sequences = sides.sequences;
      return work;
    };
    for (int which = 0; which < 2; ++which) {
      const auto& bias = plan_.bias.at(which);
      if (bias) bias_gradient(*bias, work_of(*bias), gradients_.dbias.at(which));
    }
    for (int which = 0; which < kMaxCaptured; ++which) {
      const auto& captured = plan_.captured.at(which);
      if (captured) captured_gradient(*captured, work_of(*captured), which);
    }
    if (gradients_.dsinks.present) {
      const int tiles = plan_.query_tiles.per_head;
      sum_parts(call_, {inputs_.guard(),
                        prepared.sink_parts,
                        tiles,
                        1,
                        tiles,
                        gradients_.dsinks,
                        {.heads = problem_.heads}});
    }
  }

 private:
  [[nodiscard]] i64 query_tiles() const { return i64{plan_.query_tiles.per_head} * problem_.heads; }
  [[nodiscard]] i64 split_tiles() const {
    return plan_.splits > 1 ? i64{plan_.key_tiles.per_head} * problem_.kv_heads : 0;
  }
  /// One to claim work tiles with, and one for each tile of keys that is split.
  [[nodiscard]] int counters_per_launch() const { return 1 + static_cast<int>(split_tiles()); }

  template <class Params>
  Params gradient_params(const auto& config) {
    Params params{};
    inputs_.bind(config, params);
    params.sums = sums_;
    return params;
  }

  PrepareParams prepare(const Schedule& schedule) {
    const int counters = counters_per_launch() * plan_.column_blocks * (plan_.dv_kernel ? 2 : 1) +
                         static_cast<int>(plan_.bias.size()) +
                         (problem_.differentiates_captured() ? kMaxCaptured : 0);
    PrepareParams params{.guard = inputs_.guard(),
                         .schedule = schedule,
                         .late = plan_.late_tiles,
                         .scores = inputs_.scores(),
                         .results = backward_.results,
                         .dout = inputs_.dout(),
                         .dlse = gradients_.dlse,
                         .sums = sums_,
                         .head_dim = padded_columns(problem_.head_dim),
                         .counters_per_tile = plan_.dq_counters,
                         .counters = call_.take<int>(counters),
                         .counter_count = counters};
    if (problem_.has_sinks) {
      // Not every number of a ragged batch has a tile.
      params.sink_parts = call_.take<float>(query_tiles());
      call_.clear(params.sink_parts, query_tiles() * sizeof(float));
    }
    if (backward_.repeated) {
      PrepareParams other = params;
      other.guard = inputs_.only_for(TooWide::kOnlyDout).guard();
      other.results = *backward_.repeated;
      call_.launch(plan_.prepare, other, plan_.prepare_work.blocks);
      params.guard = inputs_.only_for(TooWide::kInputs).guard();
    }
    call_.launch(plan_.prepare, params, plan_.prepare_work.blocks);
    return params;
  }

  void launch_over_keys(const Config& config, const Schedule& schedule) {
    auto params = gradient_params<BackwardParams>(config);
    params.schedule = schedule;
    params.sums.dkv.numbering = plan_.key_tiles;
    if constexpr (requires { config.dkv_floats(); }) {
      params.sums.dkv.sums = call_.take<float>(split_tiles() * config.dkv_floats());
    }
    if constexpr (requires { config.dq_tile(); }) {
      params.dq.layout = gradients_.dq;
      map_source(call_, params.dq, config.head_dim, config.dq_tile());
      if (config.stores_dkv_by_tma()) {
        params.dk.layout = gradients_.dk;
        params.dv.layout = gradients_.dv;
        map_source(call_, params.dk, config.head_dim, kStoreStaging);
        map_source(call_, params.dv, config.value_dim, kStoreStaging);
      }
    }
    for (int block = 0; block < plan_.column_blocks; ++block) {
      params.column_block = block;
      params.schedule.tile_counter = counters_;
      params.sums.dkv.counters = counters_ + 1;
      counters_ += counters_per_launch();
      call_.launch(config, params, plan_.work.blocks);
    }
  }

  void launch_bias_kernel(const BiasGradient& bias, const BiasGradientWork& work) {
    auto params = gradient_params<BiasGradientParams>(bias.kernel);
    params.work = work;
    params.tile_counter = counters_++;
    call_.launch(bias.kernel, params, bias.blocks);
  }

  /// The partial sums lie by part, sequence and head, so a tensor that the sequences share simply
  /// has more of them.
  void captured_gradient(const BiasGradient& captured, BiasGradientWork work, int which) {
    work.part_stride = work.bias.elements();
    const i64 floats = captured.parts * work.part_stride;
    auto* const parts = call_.take<float>(floats);
    work.target = contiguous(parts, work.bias, Scalar::float32);
    launch_bias_kernel(captured, work);

    const Shape shape = problem_.captured.at(which).value_or(BiasSpec{}).shape;
    const i64 elements = shape.elements();
    if (elements == 0) return;
    const int count = static_cast<int>(floats / elements);
    const Strided& gradient = gradients_.dcaptured.at(which);
    sum_parts(call_, {inputs_.guard(), parts, count, elements, 1, gradient, shape},
              /*by_warps=*/true);
  }

  void bias_gradient(const BiasGradient& bias, BiasGradientWork work, const Strided& gradient) {
    const Shape& shape = work.bias;
    const SumPartsParams zeros{.guard = inputs_.guard(), .sum = gradient, .shape = shape};
    if (has_no_effect(shape, problem_, backward_.operands, gradients_)) {
      return sum_parts(call_, zeros);
    }
    // A dry run cannot tell which way a real call will go, so it takes both.
    if (shape.columns == 1 && call_.is_dry_run()) sum_parts(call_, zeros);
    if (bias.parts == 1) {
      work.target = gradient;
      work.whole_lines =
          gradient.type == problem_.type && has_aligned_rows(gradient) && shape.columns % 8 == 0;
      return launch_bias_kernel(bias, work);
    }
    auto* const parts = call_.take<float>(bias.parts * shape.elements());
    work.target = contiguous(parts, shape, Scalar::float32);
    work.part_stride = shape.elements();
    work.whole_lines = shape.rows > 1 && shape.columns % 8 == 0;
    launch_bias_kernel(bias, work);
    sum_parts(call_, {inputs_.guard(), parts, bias.parts, work.part_stride, 1, gradient, shape});
  }

  const TiledBackward& plan_;
  const BackwardCall& backward_;
  Call& call_ = backward_.call;
  const Problem& problem_ = backward_.problem;
  Inputs& inputs_ = backward_.inputs;
  const GradientOperands& gradients_ = backward_.gradients;
  GradientSums sums_;
  int* counters_ = nullptr;  ///< Those that `prepare` clears and no launch has used yet.
};

}  // namespace rapt::cuda
