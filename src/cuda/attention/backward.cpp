#include "cuda/attention/inputs.hpp"
#include "cuda/attention/passes.hpp"

namespace rapt::cuda {
namespace {

void sum_parts(const Call& call, const SumPartsParams& params) {
  constexpr int kEnoughThreads = 1 << 16;
  const i64 elements = params.shape.elements();
  const auto& config =
      params.count >= 32 && elements < kEnoughThreads ? kSumManyParts : kSumFewParts;
  call.launch(config, params, ceil_div(elements * config.lanes, SumPartsConfig::kThreads));
}

class Backward {
 public:
  Backward(Call& call, const Problem& problem, const BackwardChoice& choice,
           const Operands& operands, const GradientOperands& gradients)
      : call_(call),
        problem_(problem),
        choice_(choice),
        operands_(operands),
        gradients_(gradients),
        shapes_(problem),
        inputs_(call, problem, operands),
        dout_(call.input(gradients.dout, shapes_.out)),
        common_(common_sequence(problem, operands)) {}

  void run() {
    const GradientSums sums = place_sums();
    PrepareParams prepare = prepare_params(sums);
    IndexParams index{};
    prepare.schedule = place_schedule(call_, choice_.prepare_work, common_, index.queries);
    const Schedule schedule = place_schedule(call_, choice_.work, common_, index.keys);
    if (problem_.ragged()) {
      index.batch = operands_.batch;
      index.status = call_.status();
      if (choice_.bias[0] || choice_.bias[1]) {
        index.sequences = call_.take<Sequence>(problem_.sequences());
      }
      call_.launch(kIndexConfig, index, 2);
    }
    call_.launch(choice_.prepare, prepare, choice_.prepare_work.blocks);
    launch_main(choice_.config, schedule, sums, prepare.counters);
    if (choice_.dv_config) {
      launch_main(*choice_.dv_config, schedule, sums, prepare.counters + counters_per_launch());
    }

    for (int which = 0; which < 2; ++which) {
      if (const auto& bias = choice_.bias.at(which)) {
        bias_gradient(*bias, gradients_.dbias.at(which), sums, index.sequences);
      }
    }
    if (gradients_.dsinks.present) {
      const int tiles = choice_.query_tiles.per_head;
      sum_parts(call_, {.parts = prepare.sink_parts,
                        .count = tiles,
                        .part_stride = 1,
                        .element_stride = tiles,
                        .sum = gradients_.dsinks,
                        .shape = {.heads = problem_.heads}});
    }
    call_.finish();
  }

 private:
  [[nodiscard]] i64 records() const { return i64{choice_.query_tiles.per_head} * problem_.heads; }
  [[nodiscard]] i64 split_tiles() const {
    return choice_.splits > 1 ? i64{choice_.key_tiles.per_head} * problem_.kv_heads : 0;
  }

  /// One to claim items with, and one for each tile of keys that is split.
  [[nodiscard]] int counters_per_launch() const { return 1 + static_cast<int>(split_tiles()); }

  void launch_main(const hopper::BackwardConfig& config, const Schedule& schedule,
                   const GradientSums& sums, int* counters) {
    hopper::BackwardParams params{.schedule = schedule, .sums = sums};
    inputs_.bind(config, params);
    params.dout = call_.map(dout_, config.value_dim, config.dout_tile());
    params.schedule.claimed = counters;
    params.sums.dkv = {call_.take<float>(split_tiles() * config.dkv_tile_floats()), counters + 1,
                       choice_.key_tiles};
    call_.launch(config, params, choice_.work.blocks);
  }

  GradientSums place_sums() {
    const hopper::BackwardConfig& config = choice_.config;
    const i64 pieces = records() * config.dq_pieces();
    return {.records = call_.take<char>(records() * query_record_bytes(config.kQueries)),
            .dq = {call_.take<float>(choice_.sums_dq ? pieces * config.dq_piece_floats() : 0),
                   call_.take<int>(pieces), choice_.query_tiles},
            .dq_out = call_.output(gradients_.dq, shapes_.q),
            .dk_out = call_.output(gradients_.dk, shapes_.k),
            .dv_out = call_.output(gradients_.dv, shapes_.v),
            .group = problem_.group(),
            .splits = choice_.splits,
            .repeatable = problem_.deterministic,
.heads_outermost = problem_.band.left != Band::kOpen && choice_.splits == 1};
  }

  PrepareParams prepare_params(const GradientSums& sums) {
    PrepareParams params{};
    params.scores = inputs_.scores();
    params.results.out = call_.input(operands_.out, shapes_.out);
    params.results.lse = operands_.lse;
    Saved(problem_).locate(operands_.saved, params.results);
    params.dout = dout_;
    params.dlse = gradients_.dlse;
    params.sums = sums;
    params.head_dim = choice_.config.head_dim;
    params.counters_per_record = choice_.config.dq_pieces();
    params.counter_count = counters_per_launch() * (choice_.dv_config ? 2 : 1);
    params.counters = call_.take<int>(params.counter_count);
    if (problem_.has_sinks) {
      // Not every number of a ragged batch has a tile.
      params.sink_parts = call_.take<float>(records());
      call_.clear(params.sink_parts, records() * sizeof(float));
    }
    return params;
  }

  void bias_gradient(const BiasGradientChoice& choice, const Strided& gradient,
                     const GradientSums& sums, const Sequence* sequences) {
    hopper::BiasGradientParams params{};
    inputs_.bind(choice.config, params);
    params.dout = call_.map(dout_, choice.config.value_dim, choice.config.dout_tile());
    BiasGradientWork& work = params.work = choice.work;
    work.shape = common_;
    work.sequences = sequences;
    work.records = sums.records;
    work.record_queries = choice_.config.kQueries;
    work.numbering = choice_.query_tiles;

    const Shape& shape = work.bias;
    if (choice.parts == 1) {
      work.target = gradient;
      work.whole_lines =
          gradient.type == problem_.type && has_aligned_rows(gradient) && shape.columns % 8 == 0;
      return call_.launch(choice.config, params, choice.blocks);
    }
    auto* const parts = call_.take<float>(choice.parts * shape.elements());
    work.target = contiguous(parts, shape, Scalar::float32);
    work.part_stride = shape.elements();
    call_.launch(choice.config, params, choice.blocks);
    sum_parts(call_, {.parts = parts,
                      .count = choice.parts,
                      .part_stride = work.part_stride,
                      .element_stride = 1,
                      .sum = gradient,
                      .shape = shape});
  }

  Call& call_;
  const Problem& problem_;
  const BackwardChoice& choice_;
  const Operands& operands_;
  const GradientOperands& gradients_;
  Shapes shapes_;
  Inputs inputs_;
  Strided dout_;
  Sequence common_;
};

}  // namespace

void run_backward(Call& call, const Problem& problem, const BackwardChoice& choice,
                  const Operands& operands, const GradientOperands& gradients) {
  Backward(call, problem, choice, operands, gradients).run();
}

}  // namespace rapt::cuda
