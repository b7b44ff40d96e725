// `append_kv` on the CPU: each task writes up to 32 new tokens of one sequence.
#include <vector>

#include "core/backend.hpp"
#include "core/check.hpp"
#include "cpu/bad_lengths.hpp"
#include "cpu/parallel.hpp"

namespace rapt::cpu {
namespace {

constexpr int kTokensPerTask = 32;

struct Task {
  AppendSpan span;
  Range tokens;
};

using Writer = void (*)(const Append&, const Task&);

template <Scalar kType, Scalar kCacheType, int kWidth>
void write_tokens(const Append& append, const Task& task) {
  for (int token = task.tokens.begin; token < task.tokens.end; ++token) {
    append.write_token<kType, kCacheType, kWidth>(task.span, token);
  }
}

template <Scalar kType>
Writer writer_from(const Append& append) {
  constexpr Scalar kFp8 = Scalar::float8_e4m3;
  const bool wide = append.width == Append::kWide;
  if (append.k.to.type == kFp8) {
    return wide ? write_tokens<kType, kFp8, Append::kWide> : write_tokens<kType, kFp8, 1>;
  }
  return wide ? write_tokens<kType, kType, Append::kWide> : write_tokens<kType, kType, 1>;
}

Writer writer_of(const Append& append) {
  const Scalar type = append.k.from.type;
  if (type == Scalar::float16) return writer_from<Scalar::float16>(append);
  if (type == Scalar::bfloat16) return writer_from<Scalar::bfloat16>(append);
  if (type == Scalar::float32) return writer_from<Scalar::float32>(append);
  return writer_from<Scalar::float8_e4m3>(append);
}

void check_positions(const Rotary& rotary, int sequence, BatchIndex batch, Range rows) {
  if (rotary.covers(batch, rows)) return;
  int row = rows.begin;
  while (rotary.covers(batch, {row, row + 1})) ++row;
  fail(Error::Kind::lengths, "token_positions has ", rotary.position_of(batch, row),
       " for sequence ", sequence, ", but rotary_cos has ", rotary.positions, " positions");
}

/// Throws if the sequence is bad.
void check_span(const Append& append, int sequence) {
  const AppendSpan span = append.span(sequence);
  if (span.fits) {
    check_positions(append.rotary, sequence, span.batch, span.keys);
    check_positions(append.rotary, sequence, span.batch, span.queries);
    return check_pages(append.pages, sequence, span.batch, span.slots);
  }
  if (append.slots.present) {
    fail(Error::Kind::lengths, "slots has ", append.slots.integer(append.slots.offset(span.batch)),
         " for token ", sequence, ", but the cache has ", append.capacity, " slots");
  }
  const int count =
      checked_rows(append.keys, {"cu_seqlens", ""}, sequence, span.batch, 0, true).used.size();
  checked_rows(append.queries, {"cu_seqlens_q", ""}, sequence, span.batch, 0, true);
  const i64 length = append.lengths.integer(append.lengths.offset(span.batch));
  if (length < 0 || length > append.capacity - count) {
    fail(Error::Kind::lengths, "seqlens_k gives sequence ", sequence, " a length of ", length,
         ", but with ", count, " new tokens it must lie between 0 and the cache's capacity of ",
         append.capacity);
  }
  fail(Error::Kind::lengths, append.rotary.starts.present ? "rotary_positions" : "seqlens_k",
       " puts the new tokens of sequence ", sequence, " outside the ", append.rotary.positions,
       " positions of rotary_cos");
}

}  // namespace

void append_kv(const Append& append, const Context& context) {
  for (int sequence = 0; sequence < append.sequences; ++sequence) check_span(append, sequence);
  std::vector<Task> tasks;
  double tokens = 0;
  for (int sequence = 0; sequence < append.sequences; ++sequence) {
    const AppendSpan span = append.span(sequence);
    append.write_length(span, /*good=*/true);
    tokens += span.tokens();
    for (int first = 0; first < span.tokens(); first += kTokensPerTask) {
      tasks.push_back({span, {first, min(first + kTokensPerTask, span.tokens())}});
    }
  }
  const Writer writer = writer_of(append);
  const int threads = thread_count(context, tokens * append.pieces_per_token() * append.width);
  parallel_for(std::ssize(tasks), threads,
               [&](i64 index, int /*thread*/) { writer(append, tasks[index]); });
}

}  // namespace rapt::cpu
