// What a call works out before its tasks run: where the sequences lie, and the mask as bits.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/parallel.hpp"
#include "cpu/tasks.hpp"

namespace rapt::cpu {

/// Rows of the queries or of the keys that lie before, between or after the used ones.
struct Gap {
  BatchIndex batch;
  int heads = 0;
  Range rows;
};

/// Fills those rows of a float tensor with zeros.
void clear(const std::vector<Gap>& gaps, const Strided& tensor, int columns, int threads);

struct Batch {
  /// Throws if a length, an offset or a page number is bad.
  Batch(const Problem& problem, const Operands& operands, const Context& context);

  Call call;
  std::vector<Sequence> sequences;
  /// Longest first, so that no thread is left alone with a long sequence at the end.
  std::vector<const Sequence*> by_size;
  std::vector<Gap> q_gaps;
  std::vector<Gap> k_gaps;
  std::vector<u32> mask_words;  ///< Behind `call.mask`, unless the caller packed the mask.
  int threads = 1;
};

/// Runs `pass(call)`, and once more if that finds heads which need `FloatGemms`. Returns those.
std::vector<u8> run_keeping_subnormals(const Batch& batch, Call& call, const auto& pass) {
  const i64 heads = std::ssize(batch.sequences) * call.problem.kv_heads;
  std::vector<u8> marks(call.gemm_kind == GemmKind::floats ? 0 : heads);
  call.float_gemms = marks.data();
  pass(call);
  call.repeats = std::ranges::any_of(marks, [](u8 mark) { return mark != 0; });
  if (call.repeats) pass(call);
  return marks;
}

/// Throws if a pass has set `Call::fault`.
void check_no_fault(bool fault);

// The two passes write the rows of every sequence, and leave the gaps alone.
void forward(const Batch& batch);
void backward(const Batch& batch, const GradientOperands& gradients);

}  // namespace rapt::cpu
