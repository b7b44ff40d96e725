// The launches around a backward kernel for chosen keys: see `ChosenBackwardParams`.
#pragma once

#include "cuda/attention/query_work.hpp"
#include "cuda/attention/table_gradients.hpp"
#include "cuda/plan/backward.hpp"

namespace rapt::cuda {

/// Whether the gradients are summed as integers, which takes two runs of the main kernel.
inline bool has_fixed_sums(const Problem& problem) {
  return problem.deterministic || problem.type == Scalar::float32;
}

/// Whether the main kernel is only ever run with `SumStep::add_floats`.
inline bool only_adds_floats(const Problem& problem) {
  return !has_fixed_sums(problem) && most_refined_queries(problem) == 0;
}

class ChosenBackwardLaunches {
 public:
  /// Queues all that comes before the main kernel, and fills in `params`, except for its inputs.
  ChosenBackwardLaunches(const BackwardCall& backward, const QueryWork& work,
                         const TiledWork& prepare_work, ChosenBackwardParams& params)
      : backward_(backward), params_(params), prepare_blocks_(prepare_work.blocks) {
    const Operands& operands = backward.operands;
    params.key_indices = operands.key_indices;
    params.choice = problem_.chosen.value_or(KeyChoice{});
    params.status = call_.status();
    params.values_are_keys = values_are_keys(problem_, operands);
    params.sums_key_gradients = backward.sums_key_gradients;
    params.lookups = tables_.sums();
    params.sums = {.lse_delta = call_.take<LseDeltaTile>(query_tiles_),
                   .dq = {.numbering = numbering_},
                   .dq_out = gradients_.dq,
                   .group = problem_.group()};
    params.dk = cleared_sum(padded(shapes_.k));
    params.dv = params.sums_key_gradients ? params.dk : cleared_sum(padded(shapes_.v));
    for (int which = 0; which < 2; ++which) {
      const auto& spec = problem_.bias.at(which);
      if (spec && spec->gradient && !has_no_effect(spec->shape, problem_, operands, gradients_))
        params.dbias[which] = cleared_sum(spec->shape);
    }
    for (int which = 0; which < kMaxCaptured; ++which) {
      if (const auto& spec = problem_.captured.at(which); spec && spec->gradient)
        params.dcaptured[which] = cleared_sum(spec->shape);
    }
    float* const sink_parts = problem_.has_sinks ? cleared<float>(query_tiles_) : nullptr;

    // The keys' table is not used. Making it puts NaN in the sums of bad sequences.
    const auto sides = Schedules(backward).of_both(
        prepare_work, tile_side(problem_, problem_.k, kMaxRows, 1), false,
        {.dq = gradients_.dq, .dk = params.dk.floats, .dv = params.dv.floats});
    params.schedule = work.schedule(backward, gradients_.dq);
    prepare_ = {.schedule = sides.queries,
                .scores = backward.inputs.scores(),
                .results = backward.results,
                .q = backward.inputs.q(),
                .k = backward.inputs.k(),
                .dout = backward.inputs.dout(),
                .dlse = gradients_.dlse,
                .sink_parts = sink_parts,
                .sums = params.sums,
                .head_dim = padded_columns(problem_.head_dim),
                .counters_per_tile = 0};
  }

  /// `launch_main()` queues the main kernel with `params` as they then are.
  void run(const auto& launch_main) {
    const auto step = [&](SumStep which) {
      params_.step = which;
      launch_main();
    };
    PrepareConfig config{.value_dim = padded_columns(problem_.value_dim),
                         .keys = LseDeltaTile::kQueries,
                         .type = problem_.type,
                         .dropout = problem_.dropout.has_value(),
                         .sinks = problem_.has_sinks};
    // Without `saved`, the call may hold only some of a row's keys.
    const int most = most_refined_queries(problem_);
    if (most > 0 && (call_.is_dry_run() || backward_.operands.saved != nullptr)) {
      const Shape rows{problem_.outer, problem_.inner, problem_.heads, most};
      params_.most_queries = prepare_.most_queries = most;
      params_.ds_sums = contiguous(call_.take<float>(rows.elements()), rows, Scalar::float32);
      call_.launch(config, prepare_, prepare_blocks_);
      step(SumStep::sum_rows);
      prepare_.ds_sums = params_.ds_sums;
      config.refines = 1;
    }
    call_.launch(config, prepare_, prepare_blocks_);
    if (has_fixed_sums(problem_)) step(SumStep::find_largest);
    step(has_fixed_sums(problem_) ? SumStep::add_fixed : SumStep::add_floats);
    finish();
  }

 private:
  static Shape padded(Shape shape) {
    shape.columns = padded_columns(shape.columns);
    return shape;
  }

  template <class T>
  T* cleared(i64 count) {
    T* const data = call_.take<T>(count);
    call_.clear(data, count * sizeof(T));
    return data;
  }

  GradientSum cleared_sum(const Shape& shape) {
    return {contiguous(cleared<float>(shape.elements()), shape, Scalar::float32),
            has_fixed_sums(problem_) ? cleared<i64>(shape.elements()) : nullptr};
  }

  void round(const GradientSum& sum, const Strided& gradient, const Shape& shape, int columns = 1) {
    call_.launch(RoundSumConfig{columns}, RoundSumParams{sum, gradient, shape},
                 ceil_div(shape.elements(), columns * RoundSumConfig::kThreads));
  }

  void finish() {
    round(params_.dk, gradients_.dk, padded(shapes_.k), 8);
    // Staging may have parted a dv that is a view of dk, and it then copies both back.
    if (!sums_key_gradients(problem_, gradients_))
      round(params_.dv, gradients_.dv, padded(shapes_.v), 8);
    for (int which = 0; which < 2; ++which) {
      if (const auto& spec = problem_.bias.at(which); spec && spec->gradient)
        round(params_.dbias[which], gradients_.dbias.at(which), spec->shape);
    }
    for (int which = 0; which < kMaxCaptured; ++which) {
      if (const auto& spec = problem_.captured.at(which); spec && spec->gradient)
        round(params_.dcaptured[which], gradients_.dcaptured.at(which), spec->shape);
    }
    tables_.finish();
    if (!gradients_.dsinks.present) return;
    const int tiles = numbering_.per_head;
    sum_parts(call_, {{},
                      prepare_.sink_parts,
                      tiles,
                      1,
                      tiles,
                      gradients_.dsinks,
                      Shape{.heads = problem_.heads}});
  }

  const BackwardCall& backward_;
  ChosenBackwardParams& params_;
  int prepare_blocks_;
  Call& call_ = backward_.call;
  const Problem& problem_ = backward_.problem;
  const GradientOperands& gradients_ = backward_.gradients;
  Shapes shapes_{problem_};
  TileNumbering numbering_ = number_tiles(problem_, problem_.q, LseDeltaTile::kQueries);
  i64 query_tiles_ = i64{numbering_.per_head} * problem_.heads;
  TableGradients tables_{backward_};
  PrepareParams prepare_;
};

/// A whole backward pass. Unless the problem `only_adds_floats`, the kernel follows `step`.
template <class Config>
struct ChosenBackward {
  /// `heads` are those of the kernel's schedule. It has a CTA for each number, unless the caller
  /// changes `blocks`.
  ChosenBackward(const Config& config, const Request& request, int heads)
      : kernel(config),
        work(request.problem, heads),
        prepare(prepare_work(request.problem, request.limits)),
        blocks(work.count) {}

  /// `params` may be of a derived type, and have its own members set.
  void launch(const BackwardCall& backward, auto& params) const {
    ChosenBackwardLaunches launches(backward, work, prepare, params);
    backward.inputs.bind(kernel, params);
    launches.run([&] { backward.call.launch(kernel, params, blocks); });
  }

  void launch(const BackwardCall& backward) const {
    ChosenBackwardParams params{};
    launch(backward, params);
  }

  void describe(std::ostream& text, const Problem& problem) const {
    text << "\nbackward: " << blocks << " CTA(s) of " << kernel.threads() << " threads and "
         << kernel.shared_bytes() / 1024 << " KB; dK and dV are summed atomically"
         << (has_fixed_sums(problem) ? ", as integers, which takes two runs" : "");
  }

  Config kernel;
  QueryWork work;
  TiledWork prepare;
  int blocks;
};

}  // namespace rapt::cuda
