// A plan's workspace, kernels and description, all of which follow from tracing its launches.

#include <algorithm>
#include <sstream>
#include <string_view>

#include "cuda/attention/plan.hpp"

namespace rapt::cuda {
namespace {

/// Stands in for the caller's tensors when only the plan is known.
Operands contiguous_operands(const Problem& problem) {
  const Shapes shapes(problem);
  Operands operands{};
  operands.q = contiguous(nullptr, shapes.q, problem.type);
  operands.k = contiguous(nullptr, shapes.k, problem.kv_type);
  operands.v = contiguous(nullptr, shapes.v, problem.kv_type);
  operands.out = contiguous(nullptr, shapes.out, problem.out_type());
  for (int which = 0; which < 2; ++which) {
    if (const auto& bias = problem.bias.at(which)) {
      operands.bias.at(which) = contiguous(nullptr, bias->shape, bias->type);
    }
  }
  return operands;
}

void describe_launches(std::ostream& text, const DryRuns::Pass& pass) {
  text << "\nlaunches of " << pass.name << ":";
  for (const Trace::Launch& launch : pass.launches) {
    text << (&launch == pass.launches.data() ? " " : ", ") << launch.kernel.spec().entry
         << (launch.concurrent ? " (overlaps)" : "");
  }
}

}  // namespace

bool same_kernel(const KernelSpec& a, const KernelSpec& b) {
  return std::ranges::equal(a.config, b.config) && std::string_view(a.source) == b.source;
}

DryRuns::DryRuns(const Problem& problem, const Schemes& schemes) {
  const auto trace = [&](const char* name, std::size_t& bytes, const auto& run,
                         const auto&... operands) {
    Trace trace;
    Call call;
    run(call, problem, schemes, operands...);
    bytes = std::max(bytes, call.workspace_bytes());
    passes.push_back({name, std::move(trace.launches)});
  };
  Operands operands = contiguous_operands(problem);
  trace("forward", forward_bytes, run_forward, operands);
  if (!schemes.front().forward_with_lse.empty()) {
    operands.lse.present = true;
    trace("forward with an LSE", forward_bytes, run_forward, operands);
  }
  if (!problem.training) return;
  const GradientOperands gradients{.dout = operands.out,
                                   .dq = operands.q,
                                   .dk = operands.k,
                                   .dv = operands.v,
                                   .dbias = operands.bias,
                                   .dsinks = {.present = problem.has_sinks}};
  trace("backward", backward_bytes, run_backward, operands, gradients);
}

std::vector<KernelSpec> DryRuns::kernels() const {
  std::vector<KernelSpec> specs;
  for (const Pass& pass : passes) {
    for (const Trace::Launch& launch : pass.launches) {
      const KernelSpec spec = launch.kernel.spec();
      const auto is_same = [&](const KernelSpec& other) { return same_kernel(other, spec); };
      if (std::ranges::none_of(specs, is_same)) specs.push_back(spec);
    }
  }
  return specs;
}

std::string describe(const Problem& problem, const Schemes& schemes) {
  std::ostringstream text;
  std::string title;
  const auto add = [&](const auto& offers) {
    for (const auto& offer : offers) {
      if (offer.title() != title) text << (title.empty() ? "" : "\n") << offer.title();
      title = offer.title();
      offer.describe(text, problem);
    }
  };
  const Scheme& first = schemes.front();
  add(first.forward);
  if (!first.forward_with_lse.empty()) text << "\nwith an LSE, which fp8 GEMMs are too coarse for:";
  add(first.forward_with_lse);
  add(first.backward);
  if (first.terms > 1) {
    text << "\nfloat32: "
         << (schemes.size() > 1 ? "three float16 GEMMs, or six bfloat16 ones if the range is wide"
                                : "six bfloat16 GEMMs, whatever the range");
  }
  if (problem.varlen()) text << "\nlengths: read on the device";
  if (problem.mask && !problem.mask_is_packed) {
    text << "\nmask: packed on each call; pack_mask does it once";
  }
  const DryRuns runs(problem, schemes);
  for (const DryRuns::Pass& pass : runs.passes) describe_launches(text, pass);
  return text.str();
}

}  // namespace rapt::cuda
