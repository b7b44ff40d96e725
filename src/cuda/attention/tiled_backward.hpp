#include "cuda/attention/inputs.hpp"
#include "cuda/attention/passes.hpp"
#include "cuda/attention/saved.hpp"
#include "cuda/attention/short.hpp"
#include "cuda/plan/scores.hpp"

namespace rapt::cuda {
namespace {

/// The tensors that every set of kernels works on.
struct Tensors {
  RowResults results;
  /// These replace `results` if only dO needs the wide-range scheme.
  std::optional<RowResults> repeated{};
  Strided dq;
  Strided dk;
  Strided dv;
};

/// The launches of one set of kernels.
class Backward {
 public:
  Backward(Call& call, const Problem& problem, const BackwardChoice& choice, Inputs& inputs,
           const Tensors& tensors)
      : call_(call),
        problem_(problem),
        choice_(choice),
        inputs_(inputs),
        tensors_(tensors),
        sums_{.records = call.take<QueryRecord>(records()),
              .terms = choice.terms ? call.take<QueryTerms>(records()) : nullptr,
              .dq = {call.take<float>(records() * choice.dq_floats),
                     call.take<int>(records() * choice.dq_counters), choice.query_tiles},
              .dq_out = tensors.dq,
              .dk_out = tensors.dk,
              .dv_out = tensors.dv,
              .exponent_to_product = 1 / (problem.score.scale * kLog2E),
              .group = problem.group(),
              .splits = choice.splits,
              .repeatable = problem.deterministic,
              .heads_outermost = problem.band.left != Band::kOpen && choice.splits == 1} {}

  void run(Schedules schedules, const Operands& operands, const GradientOperands& gradients) {
    std::visit([&](const auto& config) { inputs_.stage_bias_for(config); }, choice_.kernel);
    const auto sides =
        schedules.of_both(choice_.prepare_work, choice_.work, choice_.has_bias_kernel(),
                          tensors_.dq, tensors_.dk, tensors_.dv);
    const PrepareParams prepared = prepare(sides.queries, gradients.dlse);
    int* counters = prepared.counters;
    launch_over_keys(choice_.kernel, sides.keys, counters);
    if (choice_.dv_kernel) launch_over_keys(*choice_.dv_kernel, sides.keys, counters);
    if (choice_.dq_kernel) {
      auto params = gradient_params<BackwardParams>(*choice_.dq_kernel);
      params.schedule = schedules.of_queries(choice_.dq_work, tensors_.dq);
      call_.launch(*choice_.dq_kernel, params, choice_.dq_work.blocks);
    }

    const auto work_of = [&](const BiasGradientChoice& bias) {
      BiasGradientWork work = bias.work;
      work.shape = schedules.common_sequence();
      work.sequences = sides.sequences;
      return work;
    };
    for (int which = 0; which < 2; ++which) {
      const auto& bias = choice_.bias.at(which);
      if (!bias) continue;
      if (bias->work.bias.columns == 1 && rows_sum_to_zero(operands, gradients)) {
        sum_parts(
            call_,
            {.guard = inputs_.guard(), .sum = gradients.dbias.at(which), .shape = bias->work.bias});
        continue;
      }
      bias_gradient(*bias, work_of(*bias), gradients.dbias.at(which), counters++);
    }
    if (const auto& alibi = choice_.alibi) {
      alibi_gradient(*alibi, work_of(*alibi), gradients.dalibi_slopes, counters++);
    }
    if (gradients.dsinks.present) {
      const int tiles = choice_.query_tiles.per_head;
      sum_parts(call_, {.guard = inputs_.guard(),
                        .parts = prepared.sink_parts,
                        .count = tiles,
                        .part_stride = 1,
                        .element_stride = tiles,
                        .sum = gradients.dsinks,
                        .shape = {.heads = problem_.heads}});
    }
  }

 private:
  [[nodiscard]] i64 records() const { return i64{choice_.query_tiles.per_head} * problem_.heads; }
  [[nodiscard]] i64 split_tiles() const {
    return choice_.splits > 1 ? i64{choice_.key_tiles.per_head} * problem_.kv_heads : 0;
  }
  /// One to claim items with, and one for each tile of keys that is split.
  [[nodiscard]] int counters_per_launch() const { return 1 + static_cast<int>(split_tiles()); }

  template <class Params, class Config>
  Params gradient_params(const Config& config) {
    Params params{};
    inputs_.bind(config, params);
    params.sums = sums_;
    return params;
  }

  PrepareParams prepare(const Schedule& schedule, const Strided& dlse) {
    const int counters =
        counters_per_launch() * choice_.column_blocks * (choice_.dv_kernel ? 2 : 1) +
        static_cast<int>(choice_.bias.size()) + (choice_.alibi ? 1 : 0);
    PrepareParams params{.guard = inputs_.guard(),
                         .schedule = schedule,
                         .late = choice_.late_tiles,
                         .scores = inputs_.scores(),
                         .results = tensors_.results,
                         .dout = inputs_.dout(),
                         .dlse = dlse,
                         .sums = sums_,
                         .head_dim = padded_columns(problem_.head_dim),
                         .counters_per_record = choice_.dq_counters,
                         .counters = call_.take<int>(counters),
                         .counter_count = counters};
    if (problem_.has_sinks) {
      // Not every number of a ragged batch has a tile.
      params.sink_parts = call_.take<float>(records());
      call_.clear(params.sink_parts, records() * sizeof(float));
    }
    if (tensors_.repeated) {
      PrepareParams other = params;
      other.guard = inputs_.only_for(TooWide::kOnlyDout).guard();
      other.results = *tensors_.repeated;
      call_.launch(choice_.prepare, other, choice_.prepare_work.blocks);
      params.guard = inputs_.only_for(TooWide::kInputs).guard();
    }
    call_.launch(choice_.prepare, params, choice_.prepare_work.blocks);
    return params;
  }

  /// Each launch uses up some of the cleared `counters`.
  void launch_over_keys(const BackwardKernel& kernel, const Schedule& schedule, int*& counters) {
    std::visit(
        [&](const auto& config) {
          auto params = gradient_params<BackwardParams>(config);
          params.schedule = schedule;
          params.sums.dkv.numbering = choice_.key_tiles;
          if constexpr (requires { config.dkv_floats(); }) {
            params.sums.dkv.sums = call_.take<float>(split_tiles() * config.dkv_floats());
          }
          if constexpr (requires { config.dq_tile(); }) {
            params.dq.layout = tensors_.dq;
            map_source(call_, params.dq, config.head_dim, config.dq_tile());
            if (config.stages_keys()) {
              params.dk.layout = tensors_.dk;
              params.dv.layout = tensors_.dv;
              map_source(call_, params.dk, config.head_dim, kStoreStaging);
              map_source(call_, params.dv, config.value_dim, kStoreStaging);
            }
          }
          for (int block = 0; block < choice_.column_blocks; ++block) {
            params.column_block = block;
            params.schedule.claimed = counters;
            params.sums.dkv.counters = counters + 1;
            counters += counters_per_launch();
            call_.launch(config, params, choice_.work.blocks);
          }
        },
        kernel);
  }

  void launch_bias_kernel(const BiasGradientChoice& choice, const BiasGradientWork& work,
                          int* counter) {
    std::visit(
        [&](const auto& config) {
          auto params = gradient_params<BiasGradientParams>(config);
          params.work = work;
          params.claimed = counter;
          call_.launch(config, params, choice.blocks);
        },
        choice.kernel);
  }

  /// The parts lie by part, sequence and head, so shared slopes simply have more of them.
  void alibi_gradient(const BiasGradientChoice& choice, BiasGradientWork work,
                      const Strided& gradient, int* counter) {
    work.part_stride = work.bias.elements();
    const i64 floats = choice.parts * work.part_stride;
    auto* const parts = call_.take<float>(floats);
    work.target = contiguous(parts, work.bias, Scalar::float32);
    launch_bias_kernel(choice, work, counter);

    const Shape shape = problem_.alibi_gradient.value_or(Shape{});
    const i64 slopes = shape.elements();
    if (slopes == 0) return;
    const SumPartsParams sum{.guard = inputs_.guard(),
                             .parts = parts,
                             .count = static_cast<int>(floats / slopes),
                             .part_stride = slopes,
                             .element_stride = 1,
                             .sum = gradient,
                             .shape = shape};
    call_.launch(kSumManyParts, sum,
                 ceil_div(slopes * kSumManyParts.lanes, SumPartsConfig::kThreads));
  }

  void bias_gradient(const BiasGradientChoice& choice, BiasGradientWork work,
                     const Strided& gradient, int* counter) {
    const Shape& shape = work.bias;
    float* parts = nullptr;
    if (choice.parts == 1) {
      work.target = gradient;
      work.whole_lines =
          gradient.type == problem_.type && has_aligned_rows(gradient) && shape.columns % 8 == 0;
    } else {
      parts = call_.take<float>(choice.parts * shape.elements());
      work.target = contiguous(parts, shape, Scalar::float32);
      work.part_stride = shape.elements();
      work.whole_lines = shape.rows > 1 && shape.columns % 8 == 0;
    }
    launch_bias_kernel(choice, work, counter);
    if (choice.parts == 1) return;
    sum_parts(call_, {.guard = inputs_.guard(),
                      .parts = parts,
                      .count = choice.parts,
                      .part_stride = work.part_stride,
                      .element_stride = 1,
                      .sum = gradient,
                      .shape = shape});
  }

  Call& call_;
  const Problem& problem_;
  const BackwardChoice& choice_;
  Inputs& inputs_;
  const Tensors& tensors_;
  GradientSums sums_;
};

}  // namespace

void sum_parts(Call& call, const SumPartsParams& params) {
  constexpr int kEnoughThreads = 1 << 16;
  const i64 elements = params.shape.elements();
  const auto& config =
      params.count >= 32 && elements < kEnoughThreads ? kSumManyParts : kSumFewParts;
  call.launch(config, params, ceil_div(elements * config.lanes, SumPartsConfig::kThreads));
}

void run_backward(Call& call, const Problem& problem, const AttentionChoice& choice,
                  const Operands& operands, const GradientOperands& gradients) {
  Inputs inputs(call, problem, operands, gradients.dout);
  const Shapes shapes(problem);
  StagedOutputs outputs(call);
  Tensors tensors{
      .results = {.out = staged_input(call, operands.out, shapes.out), .lse = operands.lse},
      .dq = outputs.add(gradients.dq, shapes.q),
      .dk = outputs.add(gradients.dk, shapes.k),
      .dv = outputs.add(gradients.dv, shapes.v)};
  Saved(problem).locate(operands.saved, tensors.results);
  inputs.for_each_set(choice, [&](const KernelSet& set) {
    const LengthLimits done =
        run_short_backward(call, problem, choice.few_keys, operands, inputs, tensors.results.out,
                           {.dlse = gradients.dlse,
                            .dq = tensors.dq,
                            .dk = tensors.dk,
                            .dv = tensors.dv,
                            .dbias = gradients.dbias});
    if (!set.backward) return;
    // Forward could not know of dO. If it took the other scheme, its scores were rounded
    // differently, and these kernels need statistics of their own. Without `saved`, the given LSE
    // has to do, as these keys may be just some of a row's.
    if (&set != &choice.usual && (operands.saved != nullptr || call.is_dry_run())) {
      tensors.repeated = repeat_forward(call, problem, set.forward, operands, inputs);
    }
    Backward(call, problem, *set.backward, inputs, tensors)
        .run(Schedules(call, problem, operands, done), operands, gradients);
  });
  outputs.copy_back();
}

}  // namespace rapt::cuda
