// Inference with few queries, on any GPU: split-KV over the cache, then a combine kernel.

#include "cuda/families/family.hpp"
#include "cuda/attention/shared_rows.hpp"
#include "cuda/families/decode/plan.hpp"

namespace rapt::cuda::decode {
namespace {

struct Pass : DecodeChoice {
  void launch(const ForwardCall& forward) const {
    const auto& [call, problem, operands, inputs, results] = forward;
    Params params{.schedule = schedule,
                  .heads = problem.heads,
                  .group = problem.group(),
                  .value_dim = kernel.value_dim,
                  .tasks_per_warp = tasks_per_warp,
                  .status = call.status(),
                  .batch = operands.batch,
                  .q = inputs.q(),
                  .k = inputs.k(),
                  .v = inputs.v(),
                  .pages = operands.pages,
                  .out = results.out,
                  .residual = results.residual,
                  .lse = results.lse,
                  .descale = {operands.descale[0], operands.descale[1], operands.descale[2]},
                  .scores = inputs.scores(),
                  .max_scores = operands.max_scores};
    const i64 rows = params.partial_row(schedule.partials(problem.sequences()), 0, 0);
    params.partials = {.tasks = call.take<CombineTask>(schedule.tasks(problem.sequences())),
                       .stats = call.take<PartialStats>(rows),
                       .out = call.take<float>(rows * params.value_dim)};
    call.launch(kernel, params, blocks);
    if (combine) call.launch(*combine, params, combine_blocks);
  }

  void describe(std::ostream& text, const Problem& /*problem*/) const {
    text << "\ndecode: tiles of " << schedule.queries << " queries x " << schedule.heads
         << " heads x " << kernel.keys() << " keys, " << blocks << " CTA(s) of " << kernel.threads()
         << " threads and " << kernel.shared_bytes() / 1024 << " KB";
    if (!combine) return;
    text << (schedule.fixed_split > 0 ? "; split-KV by each sequence's own length"
                                      : "; split-KV evenly over the CTAs (stream-K)")
         << ", then combined";
  }
};

struct Passes {
  std::vector<DecodeChoice> choices;

  void launch(const ForwardCall& forward) const {
    for (const DecodeChoice& choice : choices) Pass{choice}.launch(forward);
  }

  void describe(std::ostream& text, const Problem& problem) const {
    for (const DecodeChoice& choice : choices) Pass{choice}.describe(text, problem);
  }
};

std::optional<ForwardOffer> forward(const Request& request) {
  // It takes float32 of any range, and so runs in the first scheme alone.
  if (request.terms == 3 && !request.problem.deterministic) return {};
  ApartOrShared<Passes> passes{{choose_decode(request.problem, request.limits)}};
  const std::vector<DecodeChoice>& choices = passes.apart.choices;
  if (choices.empty()) return {};
  const Passes shared{choose_decode(request.problem, request.limits, /*shares_rows=*/true)};
  if (shared.choices.size() == choices.size()) passes.shared = shared;
  const int most = choices.back().schedule.most_queries;
  ForwardOffer offer(0.4, passes, [most, float32 = request.terms > 1] {
    return std::string("decode kernel (") + (float32 ? "float32 FMAs" : "mma.sync") +
           ", cp.async), " +
           (most == 0 ? "since the queries are few"
                      : "for sequences of up to " + std::to_string(most) + " queries");
  });
  if (most > 0) offer.only = {.most_queries = most};
  offer.needs_terms = false;
  return offer;
}

}  // namespace

extern const Family kFamily{"decode", forward};

}  // namespace rapt::cuda::decode
