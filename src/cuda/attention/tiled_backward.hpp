// The plan and launches of a backward pass whose main kernel takes tiles of keys.
#pragma once

#include <array>
#include <optional>
#include <type_traits>
#include <utility>

#include "cuda/attention/captured_gradients.hpp"
#include "cuda/attention/key_tile_lists.hpp"
#include "cuda/attention/schedules.hpp"
#include "cuda/attention/summed_bias.hpp"
#include "cuda/attention/table_gradients.hpp"
#include "cuda/plan/backward.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda {

template <class Config, class BiasConfig>
struct TiledBackward : BackwardWork {
  using BiasGradient = BiasGradientPass<BiasConfig>;

  /// `bias_config(which)` configures the gradient kernel of a bias, or with `kNoTiledBias` that of
  /// a captured tensor.
  TiledBackward(const Config& config, const Request& request, const auto& bias_config)
      : kernel(config), short_limits(request.taken.value_or(Subset{}).lengths) {
    const Problem& problem = request.problem;
    const DeviceLimits& limits = request.limits;
    constexpr bool kComputesDq = requires { config.dq_floats(); };
    const Grid grid = grid_of(config, limits);
    const int ways =
        kComputesDq ? backward_splits(problem, config.queries(), config.keys(), grid.resident) : 1;
    static_cast<BackwardWork&>(*this) =
        plan_backward_work(problem, limits, config.scores, config.keys(), ways, grid);
    if constexpr (kComputesDq) {
      kernel.split = splits > 1;
      dq_counters = config.dq_counters();
      dq_floats = problem.k.rows > config.keys() ? config.dq_floats() : 0;
    }
    const auto gradient_of = [&](const Shape& shape, const BiasConfig& tiles) -> BiasGradient {
      const Grid own = grid_of(tiles, limits);
      return {plan_bias_gradient(problem, shape, tiles.queries(), tiles.keys(), own), tiles};
    };
    if constexpr (requires { config.sums_bias; }) {
      if (config.sums_bias) summed_bias = first_matrix_bias(problem);
      if (config.stores_bias) stored_bias = first_matrix_bias(problem);
    }
    for (int which = 0; which < 2; ++which) {
      const auto& spec = problem.bias.at(which);
      if (summed_bias == which) continue;
      if (spec && spec->gradient) bias.at(which) = gradient_of(spec->shape, bias_config(which));
    }
    if (const int queries = most_refined_queries(problem); queries > 0) {
      dscores = gradient_of(shape_for_refining_delta(problem, queries), bias_config(kNoTiledBias));
      dscores->work.most_queries = queries;
    }
    if (!problem.program.is_identity())
      captured = {request, bias_config(kNoTiledBias), !sums_lookups()};
  }

  /// Whether the main kernel adds to the gradients of a score function's tables.
  [[nodiscard]] bool sums_lookups() const {
    if constexpr (requires { kernel.sums_lookups; }) return kernel.sums_lookups;
    return false;
  }

  void launch(const BackwardCall& backward) const { Launches(*this, backward).run(nullptr); }

  /// With `launch_main(sums, counter)` in place of the main kernel's launches. The counter is 0.
  void launch(const BackwardCall& backward, const auto& launch_main) const {
    Launches(*this, backward).run(launch_main);
  }

  void describe(std::ostream& text, const Problem& problem) const {
    describe_kernel(text, "backward", kernel, work.blocks);
    if (dv_kernel) {
      text << (dq_kernel ? "; dQ and dV have launches of their own"
                         : "; dV has a launch of its own")
           << ", since the heads are wide";
    }
    if (column_blocks > 1) text << "; " << column_blocks << " blocks of columns";
    if (splits > 1) text << "; queries split " << splits << " ways to fill the GPU";
    if (late_tiles.blocks > 0) text << "; overlaps its preprocessing";
    if (sums_lookups()) text << "; also sums the tables' gradients";
    if (summed_bias) text << "; also sums a bias's gradient";
    if (stored_bias) text << "; also stores a bias's gradient, if its rows are aligned";
    if (problem.deterministic) text << "; sums are in a fixed order";
    for (const auto& each : bias) {
      if (each) describe_kernel(text, "bias gradient", each->kernel, each->blocks);
    }
    captured.describe(text);
  }

  Config kernel;                    ///< Computes dK, and dV and dQ unless those below do.
  std::optional<Config> dv_kernel;  ///< With the same work tiles.
  std::optional<Config> dq_kernel;
  std::array<std::optional<BiasGradient>, 2> bias;
  std::optional<int> summed_bias;  ///< The bias whose gradient `kernel` sums, and so not in `bias`.
  std::optional<int> stored_bias;  ///< The one whose gradient it stores, if the layout suits.
  CapturedGradients<BiasConfig> captured;
  std::optional<BiasGradient> dscores;  ///< For `sums_of_ds`.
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
        sums_{
            .lse_delta = call_.take<LseDeltaTile>(query_tiles_),
            .lse_operands = plan.lse_operands ? call_.take<LseDeltaOperand>(query_tiles_) : nullptr,
            .dq = {call_.take<float>(query_tiles_ * plan.dq_floats),
                   call_.take<int>(query_tiles_ * plan.dq_counters), plan.query_tiles},
            .dq_out = gradients_.dq,
            .dk_out = gradients_.dk,
            .dv_out = gradients_.dv,
            .inv_scale_log2 = 1 / (problem_.score.scale * kLog2E),
            .group = problem_.group(),
            .splits = plan.splits,
            .repeatable = problem_.deterministic,
            .heads_outermost = problem_.band.left != Band::kOpen && plan.splits == 1} {}

  template <class LaunchMain>
  void run(const LaunchMain& launch_main) {
    inputs_.stage_bias_for(plan_.kernel);
    const bool walks_sequences =
        plan_.bias[0] || plan_.bias[1] || plan_.dscores || plan_.captured.launches() > 0;
    const auto sides =
        schedules_.of_both(plan_.prepare_work, plan_.work, walks_sequences, gradients_);
    sequences_ = sides.sequences;
    if constexpr (requires { plan_.kernel.indexed(); }) {
      if (plan_.kernel.indexed()) lists_ = KeyTileLists(backward_, plan_, sides.keys);
    }
    const PrepareParams prepared = prepare(sides.queries);
    if constexpr (std::is_null_pointer_v<LaunchMain>) {
      launch_main_kernels(sides.keys);
    } else {
      launch_main(sums_, counters_++);
    }
    summed_bias_.finish();
    for (int which = 0; which < 2; ++which) {
      // A dry run cannot tell the layout.
      if (plan_.stored_bias == which && stored_gradient().present && !call_.is_dry_run()) continue;
      if (const auto& bias = plan_.bias.at(which)) bias_gradient(*bias, gradients_.dbias.at(which));
    }
    plan_.captured.launch(
        backward_, [&](const BiasGradient& pass) { launch_bias_kernel(pass, {}, false); },
        [&](const BiasGradient& pass) { return launch_into_workspace(pass, false); });
    tables_.finish();
    if (gradients_.dsinks.present) {
      sum_rows(prepared.sink_parts, plan_.query_tiles.per_head, gradients_.dsinks,
               {.heads = problem_.heads});
    }
  }

 private:
  template <class Params>
  Params gradient_params(const auto& config) {
    Params params{};
    inputs_.bind(config, params);
    params.sums = sums_;
    params.lookups = tables_.sums();
    return params;
  }

  PrepareParams prepare(const Schedule& schedule) {
    const int counters = counters_per_launch_ * plan_.column_blocks * (plan_.dv_kernel ? 2 : 1) +
                         static_cast<int>(plan_.bias.size()) + plan_.captured.launches();
    counters_ = call_.take<int>(counters);
    PrepareParams params{.guard = inputs_.guard(),
                         .schedule = schedule,
                         .late = plan_.late_tiles,
                         .scores = inputs_.scores(),
                         .results = backward_.results,
                         .q = inputs_.q(),
                         .k = inputs_.k(),
                         .dout = inputs_.dout(),
                         .dlse = gradients_.dlse,
                         .sums = sums_,
                         .head_dim = padded_columns(problem_.head_dim),
                         .counters_per_tile = plan_.dq_counters,
                         .counters = counters_,
                         .counter_count = counters};
    if (problem_.has_sinks) {
      // A varlen batch leaves gaps in the numbering of its tiles.
      params.sink_parts = call_.take<float>(query_tiles_);
      call_.clear(params.sink_parts, query_tiles_ * sizeof(float));
    }
    if (backward_.repeated) {
      PrepareParams other = params;
      other.guard = inputs_.only_for(TooWide::kOnlyDout).guard();
      other.results = *backward_.repeated;
      call_.launch(plan_.prepare, other, plan_.prepare_work.blocks);
      params.guard = inputs_.only_for(TooWide::kInputs).guard();
    }
    PrepareConfig config = plan_.prepare;
    // Without `saved`, the call may hold only some of a row's keys.
    if (plan_.dscores && (call_.is_dry_run() || backward_.operands.saved != nullptr)) {
      params.most_queries = plan_.dscores->work.most_queries;
      params.ds_sums = sums_of_ds(*plan_.dscores, params);
      config.refines = 1;
    }
    call_.launch(config, params, plan_.prepare_work.blocks);
    return params;
  }

  /// The sum of a row of dS shows the error of its delta. This finds it for the short sequences.
  Strided sums_of_ds(const BiasGradient& dscores, PrepareParams params) {
    params.late = {};
    call_.launch(plan_.prepare, params, plan_.prepare_work.blocks);
    float* sums = launch_into_workspace(dscores, false);
    counters_ = params.counters;  // The next launch clears them again.
    Shape rows = dscores.work.bias;
    if (const int keys = std::exchange(rows.columns, 1); keys > 1) {
      const float* const values = std::exchange(sums, call_.take<float>(rows.elements()));
      sum_rows(values, keys, contiguous(sums, rows, Scalar::float32), rows);
    }
    return contiguous(sums, rows, Scalar::float32);
  }

  [[nodiscard]] Strided stored_gradient() const {
    if (!plan_.stored_bias) return {};
    const Strided& gradient = gradients_.dbias.at(*plan_.stored_bias);
    return gradient.type == problem_.type && has_aligned_rows(gradient) ? gradient : Strided{};
  }

  void launch_main_kernels(const Schedule& keys) {
    launch_over_keys(plan_.kernel, keys);
    if (plan_.dv_kernel) launch_over_keys(*plan_.dv_kernel, keys);
    if (plan_.dq_kernel) {
      auto params = gradient_params<BackwardParams>(*plan_.dq_kernel);
      params.schedule = schedules_.of_queries(plan_.dq_work, gradients_.dq);
      call_.launch(*plan_.dq_kernel, params, plan_.dq_work.blocks);
    }
  }

  void launch_over_keys(const Config& config, const Schedule& schedule) {
    auto params = gradient_params<BackwardParams>(config);
    params.schedule = schedule;
    params.bias_sums = summed_bias_.sums();
    params.dbias = stored_gradient();
    params.index = lists_.index;
    params.last_wave = lists_.last_wave;
    params.sums.dkv.numbering = plan_.key_tiles;
    if constexpr (requires { config.dkv_floats(); }) {
      params.sums.dkv.sums = call_.take<float>(split_tiles_ * config.dkv_floats());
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
      counters_ += counters_per_launch_;
      call_.launch(config, params, plan_.work.blocks);
    }
  }

  void launch_bias_kernel(const BiasGradient& bias, const Strided& target, bool whole_lines) {
    auto params = gradient_params<BiasGradientParams>(bias.kernel);
    params.work = bias.work;
    params.work.shape = schedules_.common_sequence();
    params.work.sequences = sequences_;
    params.work.target = target;
    params.work.whole_lines = whole_lines;
    params.tile_counter = counters_++;
    call_.launch(bias.kernel, params, bias.blocks);
  }

  /// Returns the partial sums: `bias.parts` contiguous float32 tensors.
  float* launch_into_workspace(const BiasGradient& bias, bool whole_lines) {
    auto* const parts = call_.take<float>(bias.parts * bias.work.part_stride);
    launch_bias_kernel(bias, contiguous(parts, bias.work.bias, Scalar::float32), whole_lines);
    return parts;
  }

  /// Each element of `sum` is that of `count` adjacent values.
  void sum_rows(const float* values, int count, const Strided& sum, const Shape& shape) {
    sum_parts(call_, {inputs_.guard(), values, count, 1, count, sum, shape});
  }

  void bias_gradient(const BiasGradient& bias, const Strided& gradient) {
    const Shape& shape = bias.work.bias;
    const SumPartsParams zeros{.guard = inputs_.guard(), .sum = gradient, .shape = shape};
    if (has_no_effect(shape, problem_, backward_.operands, gradients_)) {
      return sum_parts(call_, zeros);
    }
    // A dry run cannot tell which way a real call will go, so it takes both.
    if (shape.columns == 1 && call_.is_dry_run()) sum_parts(call_, zeros);
    const bool even_rows = shape.columns % 8 == 0;
    if (bias.parts == 1) {
      return launch_bias_kernel(
          bias, gradient,
          even_rows && gradient.type == problem_.type && has_aligned_rows(gradient));
    }
    const float* const parts = launch_into_workspace(bias, even_rows && shape.rows > 1);
    sum_parts(call_, {inputs_.guard(), parts, bias.parts, shape.elements(), 1, gradient, shape});
  }

  const TiledBackward& plan_;
  const BackwardCall& backward_;
  Call& call_ = backward_.call;
  const Problem& problem_ = backward_.problem;
  Inputs& inputs_ = backward_.inputs;
  const GradientOperands& gradients_ = backward_.gradients;
  Schedules schedules_{backward_, plan_.short_limits};
  i64 query_tiles_ = i64{plan_.query_tiles.per_head} * problem_.heads;
  i64 split_tiles_ = plan_.splits > 1 ? i64{plan_.key_tiles.per_head} * problem_.kv_heads : 0;
  /// One for the tile scheduler, and one for each tile of keys that is split.
  int counters_per_launch_ = 1 + static_cast<int>(split_tiles_);
  GradientSums sums_;
  TableGradients tables_{backward_};
  SummedBias summed_bias_{backward_, plan_.summed_bias};
  KeyTileLists lists_;
  const Sequence* sequences_ = nullptr;
  int* counters_ = nullptr;  ///< Those that `prepare` clears and no launch has used yet.
};

}  // namespace rapt::cuda
