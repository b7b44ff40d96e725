// Chooses and launches the kernel of forward mode.
//
// In 16 bits it writes the outputs too. In float32 those come from the ordinary forward pass, since
// the backward pass counts on the bits of whichever scheme the device chose for that. The tangents
// then take the wide-range scheme.
#include "cuda/tangent/plan.hpp"

#include "cuda/families/portable/plan.hpp"
#include "cuda/plan/hopper_tiles.hpp"
#include "cuda/tangent/config.hpp"

namespace rapt::cuda {
namespace {

bool writes_outputs(const Problem& problem) { return problem.type != Scalar::float32; }

int terms_of(const Problem& problem) { return writes_outputs(problem) ? 1 : 3; }

TangentOptions tangent_options(const TangentProblem& problem) {
  TangentOptions options{problem.q_tangent, problem.k_tangent, problem.v_tangent,
                         problem.moves_scores()};
  for (int which = 0; which < 2; ++which) options.bias[which] = problem.has_bias_tangent(which);
  for (int i = 0; i < kMaxCaptured; ++i) options.captured[i] = problem.differentiates(i);
  for (int i = 0; i < kMaxTables; ++i) {
    const std::optional<TableSpec>& table = problem.tables.at(i);
    if (table && table->gradient) options.table_types[i] = table->type;
  }
  return options;
}

/// The keys in a tile, beside accumulators of so many columns. Registers decide it: O and O' take
/// one for each column, S and S' one for each key, and the options multiply those.
int tile_keys(const TangentProblem& problem, int columns, int most) {
  const int options = option_count(problem) + problem.program.lookup_count +
                      int{problem.has_bias_tangent(0)} + int{problem.has_bias_tangent(1)};
  if (columns > 64) return options == 0 ? most / 2 : 32;
  return options == 0 ? most : options <= 2 ? most / 2 : 32;
}

hopper::TangentConfig hopper_config(const TangentProblem& problem, const DeviceLimits& limits) {
  using Config = hopper::TangentConfig;
  auto config = hopper::for_problem<Config>(problem, kNoTiledBias);
  config.tangents = tangent_options(problem);
  const bool is_short = has_few_rows(problem, problem.k);
  config.tile_keys = std::min(tile_keys(problem, widest_head(problem), 128), is_short ? 64 : 128);
  hopper::deepen(config, &Config::q_stages, 2, limits);
  hopper::deepen(config, &Config::kv_stages, 4, limits);
  return config;
}

portable::TangentConfig portable_config(const TangentProblem& problem, const DeviceLimits& limits) {
  const int terms = terms_of(problem);
  portable::TangentConfig config{};
  for (const int chunk : {128, 64, 32}) {
    if (terms > 1 && chunk > 64) continue;
    config = {portable::tiling(problem, terms, chunk, {4, 64, 32}), tangent_options(problem)};
    if (terms == 1 && config.resident()) config.tile_keys = tile_keys(problem, config.chunk, 64);
    if (config.shared_bytes() <= limits.shared_bytes) break;
  }
  return config;
}

template <class Config>
struct TangentPass : TiledForward<Config> {
  const TangentProblem& problem;
  const Operands* tangents;

  void launch(const ForwardCall& forward) const {
    Call& call = forward.call;
    const Operands& given = tangents != nullptr ? *tangents : forward.operands;
    TangentParams params{};
    forward.inputs.bind(this->kernel, params);
    bind_tangents(call, given, params.tangents);

    std::optional<Staged> out;
    RowResults& results = params.tangents.results;
    results.lse = given.lse;
    if (writes_outputs(problem)) {
      results.out = out.emplace(call, given.out, Shapes(problem).out).view;
      params.results = forward.results;
      params.max_scores = forward.operands.max_scores;
      locate_saved(problem, forward.operands.saved, params.results);
    } else {
      results.out = forward.results.out;
    }
    params.schedule = this->schedule(forward);
    this->launch_blocks(call, params);
    if (out) out->copy(/*inbound=*/false);
  }

 private:
  /// Q', K' and V' are brought into form as the inputs of a call without a mask.
  void bind_tangents(Call& call, const Operands& given, Tangents& bound) const {
    Problem unmasked = static_cast<const Problem&>(problem);
    unmasked.mask.reset();
    Inputs inputs(call, unmasked, given, {});
    MainloopParams params{};
    inputs.for_each_scheme(std::array{Scheme{terms_of(problem)}},
                           [&](const Scheme& /*scheme*/) { inputs.bind(this->kernel, params); });
    bound = {params.q, params.k, params.v, {given.bias[0], given.bias[1]}};
    std::ranges::copy(given.captured, std::begin(bound.captured));
    std::ranges::copy(given.tables, std::begin(bound.tables));
    bound.sinks = given.sinks;
  }
};

ForwardOffer offer_for(const TangentProblem& problem, const DeviceLimits& limits,
                       const Operands* tangents) {
  const Request request{problem, limits, terms_of(problem)};
  const auto offer = [&]<class Config>(const TiledForward<Config>& pass, const char* family) {
    ForwardOffer made(1, TangentPass<Config>{pass, problem, tangents},
                      [=] { return std::string(family) + " kernel of forward mode"; });
    made.family = family;
    return made;
  };
  if (hopper::runs_on(limits) && writes_outputs(problem) && widest_head(problem) <= 128) {
    return offer(TiledForward(hopper_config(problem, limits), request), "hopper");
  }
  TiledForward pass(portable_config(problem, limits), request);
  pass.column_blocks = pass.kernel.chunks(pass.kernel.value_dim);
  return offer(pass, "portable");
}

class Tangent final : public TangentBackend {
 public:
  explicit Tangent(const TangentProblem& problem)
      : problem_(problem), limits_(planning_limits(problem.device.index)) {
    problem_.training = false;  // There is no backward pass to plan. `saved` is still written.
    problem_.max_scores = problem.max_scores && writes_outputs();
    const Schemes schemes = tangent_schemes(problem_, limits_);
    family_ = schemes.front().forward.front().family;
    const DryRuns runs(problem_, schemes);
    if (problem.sequences() > 0) load_kernels(problem.device.index, runs.kernels());
  }

  [[nodiscard]] bool writes_outputs() const override { return cuda::writes_outputs(problem_); }
  [[nodiscard]] std::size_t saved_bytes() const override { return cuda::saved_bytes(problem_); }
  [[nodiscard]] std::size_t workspace_bytes(const Operands& operands,
                                            const Operands& tangents) const override {
    Call call;
    run(call, operands, tangents);
    return call.workspace_bytes();
  }
  [[nodiscard]] std::string explain() const override {
    return describe(problem_, tangent_schemes(problem_, limits_));
  }
  [[nodiscard]] std::string_view family() const override { return family_; }

  void run(const Operands& operands, const Operands& tangents,
           const Context& context) const override {
    Call call(problem_.device.index, context);
    run(call, operands, tangents);
  }

 private:
  void run(Call& call, Operands operands, const Operands& tangents) const {
    if (!writes_outputs()) operands.out = tangents.out;
    run_forward(call, problem_, tangent_schemes(problem_, limits_, &tangents), operands);
  }

  TangentProblem problem_;
  DeviceLimits limits_;
  std::string_view family_;
};

}  // namespace

Schemes tangent_schemes(const TangentProblem& problem, const DeviceLimits& limits,
                        const Operands* tangents) {
  return {Scheme{terms_of(problem), {offer_for(problem, limits, tangents)}}};
}

std::unique_ptr<TangentBackend> plan_tangent(const TangentProblem& problem) {
  return std::make_unique<Tangent>(problem);
}

}  // namespace rapt::cuda
