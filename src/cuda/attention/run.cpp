// What surrounds the families' launches: staged tensors, `saved`, and float32's two schemes.

#include <algorithm>

#include "cuda/attention/plan.hpp"

namespace rapt::cuda {
namespace {

// `saved` holds each row's `RowStats`, then, for a 16-bit output, its residual, unless the caller
// keeps that.

i64 stats_bytes(const Problem& problem) {
  const i64 rows = problem.shape_on(problem.q, problem.heads, 1).elements();
  return round_up(rows * i64{sizeof(RowStats)}, 256);
}

Shape residual_shape(const Problem& problem) {
  const int columns = problem.type == Scalar::float32 ? 0 : round_up(problem.value_dim, 16);
  return problem.shape_on(problem.q, problem.heads, columns);
}

/// Queues the wide-range scheme's forward pass, to run if only dO needs that scheme. Returns its
/// results, which are in the workspace.
RowResults repeat_forward(const ForwardCall& backward, const Scheme& scheme) {
  const auto& [call, problem, operands, all_inputs, results] = backward;
  Inputs inputs = all_inputs.only_for(TooWide::kOnlyDout);
  Shape shape = Shapes(problem).out;
  shape.columns = padded_columns(shape.columns);
  ForwardCall forward{call, problem, operands, inputs};
  forward.results.out = contiguous(call.take<float>(shape.elements()), shape, Scalar::float32);
  locate_saved(problem, call.take<std::byte>(saved_bytes(problem)), forward.results);
  for (const ForwardOffer& offer : scheme.forward) offer.launch(forward);
  return forward.results;
}

/// A bad sequence's rows of dQ, dK and dV are NaN already. This does the other gradients.
void mark_bad_gradients(Call& call, const Problem& problem, const BatchLayout& batch,
                        const GradientOperands& gradients) {
  if (!problem.varlen()) return;
  MarkBadParams params{.batch = batch};
  const auto add = [&](const Strided& tensor, const Shape& shape) {
    params.gradients[params.count++] = {tensor, shape};
  };
  const auto add_each = [&](const auto& specs, const auto& tensors) {
    for (std::size_t i = 0; i < specs.size(); ++i) {
      if (const auto& spec = specs.at(i); spec && spec->gradient) add(tensors.at(i), spec->shape);
    }
  };
  add_each(problem.bias, gradients.dbias);
  add_each(problem.captured, gradients.dcaptured);
  for (int table = 0; table < kMaxTables; ++table) {
    if (const auto& spec = problem.tables.at(table); spec && spec->gradient) {
      const Shape shape{.columns = spec->elements};
      add(contiguous(gradients.dtables.at(table), shape, spec->type), shape);
    }
  }
  if (gradients.dsinks.present) add(gradients.dsinks, {.heads = problem.heads});
  if (params.count > 0) call.launch(MarkBadConfig{}, params, MarkBadConfig::kBlocks);
}

}  // namespace

i64 saved_bytes(const Problem& problem) {
  return stats_bytes(problem) + (problem.keeps_residual ? 0 : residual_shape(problem).elements());
}

void locate_saved(const Problem& problem, void* saved, RowResults& results) {
  if (saved == nullptr) return;
  results.stats = contiguous(saved, problem.shape_on(problem.q, problem.heads, 1), Scalar::int64);
  if (const Shape shape = residual_shape(problem); shape.columns > 0 && !problem.keeps_residual) {
    results.residual =
        contiguous(static_cast<std::byte*>(saved) + stats_bytes(problem), shape, Scalar::boolean);
  }
}

void run_forward(Call& call, const Problem& problem, const Schemes& schemes,
                 const Operands& operands) {
  if (problem.max_scores) {
    const Shape rows = problem.shape_on(problem.q, problem.heads, 1);
    call.launch(FillRowsConfig{}, FillRowsParams{operands.max_scores, rows, -kInfinity},
                ceil_div(rows.elements(), FillRowsConfig::kThreads));
  }
  Inputs inputs(call, problem, operands, {});
  ForwardCall forward{
      call, problem, operands, inputs, {.lse = operands.lse, .residual = operands.residual}};
  std::optional<Staged> out;
  RowResults& results = forward.results;
  const Shape shape = Shapes(problem).out;
  const Shape padded = residual_shape(problem);
  // For a float32 output from 16-bit inputs, the main kernels write a 16-bit output and its
  // residual to the workspace, as they would for backward, and a last kernel joins the two.
  if (operands.out.type != problem.out_type()) {
    results.out = contiguous(call.take<u16>(padded.elements()), padded, problem.out_type());
    results.residual = contiguous(call.take<u8>(padded.elements()), padded, Scalar::boolean);
  } else {
    results.out = out.emplace(call, operands.out, shape).view;
  }
  if (std::ranges::any_of(schemes.front().backward, &BackwardOffer::reads_saved)) {
    locate_saved(problem, operands.saved, results);
  }
  inputs.for_each_scheme(schemes, [&](const Scheme& scheme) {
    const bool other = operands.lse.present && !scheme.forward_with_lse.empty();
    for (const auto& offer : other ? scheme.forward_with_lse : scheme.forward) {
      offer.launch(forward);
    }
  });
  if (out) return out->copy(/*inbound=*/false);
  call.launch(WidenConfig{problem.out_type()},
              WidenParams{results.out, results.residual, operands.out, shape},
              ceil_div(padded.elements(), WidenConfig::kColumns * WidenConfig::kThreads));
}

void run_backward(Call& call, const Problem& problem, const Schemes& schemes,
                  const Operands& operands, const GradientOperands& gradients) {
  Inputs inputs(call, problem, operands, gradients.dout);
  const Shapes shapes(problem);
  const RowResults results{.out = staged_input(call, operands.out, shapes.out),
                           .lse = operands.lse,
                           .residual = operands.residual};
  BackwardCall backward{{call, problem, operands, inputs, results}, gradients};
  backward.sums_key_gradients = sums_key_gradients(problem, gradients);
  Staged dq(call, gradients.dq, shapes.q);
  Staged dk(call, gradients.dk, shapes.k);
  Staged dv(call, gradients.dv, shapes.v);
  backward.gradients.dq = dq.view;
  backward.gradients.dk = dk.view;
  backward.gradients.dv = dv.view;
  locate_saved(problem, operands.saved, backward.results);
  inputs.for_each_scheme(schemes, [&](const Scheme& scheme) {
    // Forward could not know of dO. If it took the other scheme, its scores were rounded
    // differently, and these kernels need statistics of their own. Without `saved`, the given LSE
    // has to do, as these keys may be just some of a row's.
    if (&scheme != schemes.data() && (operands.saved != nullptr || call.is_dry_run())) {
      backward.repeated = repeat_forward(backward, scheme);
    }
    for (const BackwardOffer& offer : scheme.backward) offer.launch(backward);
  });
  for (Staged* gradient : {&dq, &dk, &dv}) gradient->copy(/*inbound=*/false);
  mark_bad_gradients(call, problem, operands.batch, gradients);
}

}  // namespace rapt::cuda
