// The backward pass: the main kernel, then the gradients that are sums over whole heads.
#include "cpu/convert.hpp"
#include "cpu/reductions.hpp"
#include "cpu/scratch.hpp"

namespace rapt::cpu {
namespace {

/// Without a bias gradient, each key head of each sequence is a reduction of its own.
void run_heads(const Batch& batch, const BackwardCall& call) {
  std::vector<KeyHead> heads;
  std::vector<Reduction> reductions;
  for (const Sequence* sequence : batch.by_size()) {
    for (int kv_head = 0; kv_head < call.problem.kv_heads; ++kv_head) {
      reductions.push_back({std::ssize(heads), 1});
      heads.push_back({sequence, kv_head});
    }
  }
  run_reductions(call, batch.threads(), heads, std::move(reductions), /*may_split=*/true);
}

/// Sums the queries' contributions into a gradient of this shape, which has one value for each
/// head, either of each sequence or of all together.
void sum_terms(const Batch& batch, const float* terms, const Shape& shape,
               const Strided& gradient) {
  const Call& call = batch.call();
  const bool shared = shape.outer * shape.inner == 1;
  parallel_for(shape.matrices(), batch.threads(), [&](i64 matrix, int /*thread*/) {
    const auto [place, head] = place_of(shape, matrix);
    const i64 own = matrix / shape.heads;
    double sum = 0;
    for (i64 index = own; index < (shared ? call.problem.sequences() : own + 1); ++index) {
      const i64 first = call.row_index(batch[index], head, 0);
      for (int row = 0; row < batch[index].q_rows; ++row) sum += terms[first + row];
    }
    const auto total = static_cast<float>(sum);
    store_floats(&total, Elements::of(gradient, gradient.offset(place, head), 1));
  });
}

}  // namespace

void backward(const Batch& batch, const GradientOperands& gradients) {
  const Problem& problem = batch.call().problem;
  const Scratch sink_terms(1, gradients.dsinks.present ? Call::row_count(problem) : 0);
  const Scratch captured_terms(kMaxCaptured,
                               problem.differentiates_captured() ? Call::row_count(problem) : 0);
  BackwardCall call{batch.call(), gradients, sink_terms[0]};
  for (int tensor = 0; tensor < kMaxCaptured; ++tensor) {
    if (problem.differentiates(tensor)) call.captured_terms.at(tensor) = captured_terms[tensor];
  }
  if (gradients.dbias[0].present || gradients.dbias[1].present) {
    run_with_bias_gradient(batch, call);
  } else {
    run_heads(batch, call);
  }
  if (gradients.dsinks.present) {
    sum_terms(batch, call.sink_terms, {.heads = problem.heads}, gradients.dsinks);
  }
  for (int tensor = 0; tensor < kMaxCaptured; ++tensor) {
    const auto& spec = problem.captured.at(tensor);
    if (!spec || !spec->gradient) continue;
    sum_terms(batch, captured_terms[tensor], spec->shape, gradients.dcaptured.at(tensor));
  }
  batch.clear_unused_queries(gradients.dq, problem.head_dim);
  batch.clear_unused_keys(gradients.dk, problem.head_dim);
  batch.clear_unused_keys(gradients.dv, problem.value_dim);
}

}  // namespace rapt::cpu
