// The steps of a backward pass.
#include "cpu/batch.hpp"
#include "cpu/bias_gradient.hpp"
#include "cpu/chains.hpp"
#include "cpu/convert.hpp"
#include "cpu/scratch.hpp"

namespace rapt::cpu {
namespace {

/// Each key head of each sequence is a chain of its own.
void run_heads(const Batch& batch, const BackwardCall& call) {
  std::vector<KeyHead> heads;
  std::vector<Chain> chains;
  for (const Sequence* sequence : batch.by_size()) {
    for (int kv_head = 0; kv_head < call.problem.kv_heads; ++kv_head) {
      chains.push_back({std::ssize(heads), 1});
      heads.push_back({sequence, kv_head});
    }
  }
  run_chains(call, batch.threads(), heads, std::move(chains), /*may_share=*/true);
}

void sum_sink_terms(const Batch& batch, const BackwardCall& call) {
  const Strided& dsinks = call.gradients.dsinks;
  parallel_for(call.problem.heads, batch.threads(), [&](i64 head, int /*thread*/) {
    double sum = 0;
    for (const Sequence* sequence : batch.by_size()) {
      const i64 first = call.row_index(*sequence, static_cast<int>(head), 0);
      for (int row = 0; row < sequence->q_rows; ++row) sum += call.sink_terms[first + row];
    }
    const auto total = static_cast<float>(sum);
    store_floats(&total, Elements::of(dsinks, head * dsinks.head, 1));
  });
}

}  // namespace

void backward(const Batch& batch, const GradientOperands& gradients) {
  const Problem& problem = batch.call().problem;
  const Scratch sink_terms(1, gradients.dsinks.present ? Call::row_count(problem) : 0);
  const BackwardCall call{batch.call(), gradients, sink_terms[0]};
  if (gradients.dbias[0].present || gradients.dbias[1].present) {
    run_with_bias_gradient(batch, call);
  } else {
    run_heads(batch, call);
  }
  if (gradients.dsinks.present) sum_sink_terms(batch, call);
  batch.clear_unused_queries(gradients.dq, problem.head_dim);
  batch.clear_unused_keys(gradients.dk, problem.head_dim);
  batch.clear_unused_keys(gradients.dv, problem.value_dim);
}

}  // namespace rapt::cpu
