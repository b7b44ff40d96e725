// The kernels for sequences whose keys all fit one tile.

#include "cuda/attention/schedules.hpp"
#include "cuda/families/portable/plan.hpp"
#include "cuda/families/short/plan.hpp"
#include "cuda/plan/hopper_tiles.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda::short_keys {
namespace {

KeyPartials take_partials(Call& call, const Strided& sum, Shape shape, int splits) {
  shape.columns = padded_columns(shape.columns);
  return {call.take<float>(splits * shape.elements()), shape, sum};
}

Strided take_bias_sums(Call& call, const Problem& problem, const ShortPass<BackwardConfig>& pass) {
  if (pass.kernel.bias_sums == BiasSums::none) return {};
  if (pass.kernel.bias_sums == BiasSums::in_registers) {
    return {call.take<float>(i64{pass.grid.blocks()} * problem.q.rows * problem.k.rows)};
  }
  const auto& first = problem.bias[0];
  Shape shape = problem.bias.at(first && first->gradient ? 0 : 1).value_or(BiasSpec{}).shape;
  shape.rows = ceil_div(problem.q.rows, pass.kernel.queries());
  shape.columns = pass.kernel.queries() * pass.kernel.keys();
  auto* const sums = call.take<float>(shape.elements());
  call.clear(sums, shape.elements() * sizeof(float));
  return contiguous(sums, shape, Scalar::float32);
}

void finish_bias_gradient(Call& call, const Problem& problem, const ShortPass<BackwardConfig>& pass,
                          const Strided& sums, const Shape& shape, const Strided& gradient) {
  if (pass.kernel.bias_sums == BiasSums::in_l2) {
    call.launch(GatherBiasConfig{}, GatherBiasParams{sums, gradient, shape, problem.q.rows},
                ceil_div(shape.elements(), GatherBiasConfig::kThreads));
    return;
  }
  sum_parts(call, {.partials = sums.at<float>(0),
                   .count = static_cast<int>(pass.grid.blocks() / shape.matrices()),
                   .partial_stride = shape.elements(),
                   .element_stride = 1,
                   .sum = gradient,
                   .shape = shape});
}

/// In place of a configuration, binds the inputs with no tensor maps.
struct Unmapped {
  const ScoreOptions& scores;
};

template <class Config>
struct Pass : ShortPass<Config> {
  std::optional<LengthLimits> only;
  bool saves;

  template <class Params>
  [[nodiscard]] Params common_params(const ForwardCall& forward) const {
    Params params{};
    if (this->kernel.portable) {
      forward.inputs.bind(Unmapped{this->kernel.scores}, params);
    } else {
      forward.inputs.bind(this->kernel, params);
    }
    params.schedule = this->schedule;
    params.schedule.shape = Schedules(forward).common_sequence();
    params.grid = this->grid;
    params.prefetching_blocks = this->prefetching_blocks;
    params.batch = forward.operands.batch;
    params.limits = only.value_or(LengthLimits{});
    return params;
  }

  template <class PortableConfig>
  void launch_main(Call& call, auto& params) const {
    if (!this->kernel.portable) return call.launch(this->kernel, params, this->grid.blocks());
    call.launch(PortableConfig{this->kernel}, params, this->grid.blocks());
  }

  void launch(const ForwardCall& forward) const {
    auto params = common_params<ForwardParams>(forward);
    params.results = forward.results;
    params.max_scores = forward.operands.max_scores;
    if (!saves) {
      params.results.stats = {};
      params.results.residual = forward.operands.residual;
    }
    launch_main<PortableForwardConfig>(forward.call, params);
  }

  void launch(const BackwardCall& backward) const {
    Call& call = backward.call;
    const Problem& problem = backward.problem;
    const GradientOperands& gradients = backward.gradients;
    const BackwardConfig& kernel = this->kernel;
    auto params = common_params<BackwardParams>(backward);
    if (backward.operands.saved == nullptr) {
      params.out = backward.results.out;
      params.residual = backward.results.residual;
      params.lse = backward.results.lse;
    }
    params.dlse = gradients.dlse;
    params.dq = gradients.dq;

    const int splits = this->schedule.tiles;
    if (kernel.split) {
      const Shapes shapes(problem);
      params.dk_partials = take_partials(call, gradients.dk, shapes.k, splits);
      params.dv_partials = take_partials(call, gradients.dv, shapes.v, splits);
    } else {
      params.dk.layout = gradients.dk;
      params.dv.layout = gradients.dv;
    }
    if (!kernel.split && !kernel.portable) {
      map_source(call, params.dk, kernel.head_dim, kernel.k_tile());
      map_source(call, params.dv, kernel.value_dim, kernel.v_tile());
    }
    params.bias_sums = take_bias_sums(call, problem, *this);
    launch_main<PortableBackwardConfig>(call, params);
    if (kernel.split) {
      call.launch(SumSplitsConfig{problem.type},
                  SumSplitsParams{{params.dk_partials, params.dv_partials}, splits},
                  ceil_div(params.dk_partials.vectors() + params.dv_partials.vectors(),
                           SumSplitsConfig::kThreads));
    }
    for (int which = 0; which < 2; ++which) {
      const auto& bias = problem.bias.at(which);
      if (!bias || !bias->gradient) continue;
      finish_bias_gradient(call, problem, *this, params.bias_sums, bias->shape,
                           gradients.dbias.at(which));
    }
  }

  void describe(std::ostream& text, const Problem& /*problem*/) const {
    const Config& kernel = this->kernel;
    describe_kernel(text, Config::kBackward ? "short backward" : "short forward", kernel,
                    this->grid.blocks());
    if (only) text << "; for the sequences of up to " << only->queries << " queries whose keys fit";
    if (const int splits = this->schedule.tiles; splits > 1) {
      text << "; queries split " << splits << " ways to fill the GPU";
    }
    if (kernel.has_resident_bias()) text << "; each CTA keeps its bias in registers";
    if constexpr (Config::kBackward) {
      if (kernel.bias_sums == BiasSums::in_l2) text << "; the bias's gradient is summed in L2";
    }
  }
};

template <class AnOffer, auto kPass>
std::optional<AnOffer> offer_for(const Request& request) {
  const ShortChoice choice = choose_short(request.problem, request.limits);
  const auto& plan = choice.*kPass;
  if (!plan) return {};
  AnOffer offer(0.5, Pass<decltype(plan->kernel)>{*plan, choice.only, choice.saves},
                plan->kernel.portable ? portable::title_for(request) : hopper::title);
  if (choice.only) offer.only = {.lengths = *choice.only};
  offer.reads_saved = choice.saves;
  return offer;
}

}  // namespace

extern const Family kFamily{"short", offer_for<ForwardOffer, &ShortChoice::forward>,
                            offer_for<BackwardOffer, &ShortChoice::backward>};

}  // namespace rapt::cuda::short_keys
