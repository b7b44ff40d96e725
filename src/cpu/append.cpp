// Shares the tokens of an append among threads.
#include <vector>

#include "core/cache.hpp"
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

}  // namespace

void append_kv(const Append& append, const Context& context) {
  std::vector<Task> tasks;
  double tokens = 0;
  for (int sequence = 0; sequence < append.sequences; ++sequence) {
    const AppendSpan span = append.span(sequence);
    const bool good = span.fits && append.pages.covers(span.batch, span.slots);
    append.report(span, good, context.status);
    if (!good) continue;
    tokens += span.tokens();
    for (int first = 0; first < span.tokens(); first += kTokensPerTask) {
      tasks.push_back({span, {first, lesser(first + kTokensPerTask, span.tokens())}});
    }
  }
  const Writer writer = writer_of(append);
  const int threads = thread_count(context, tokens * append.pieces_per_token() * append.width);
  parallel_for(std::ssize(tasks), threads,
               [&](i64 index, int /*thread*/) { writer(append, tasks[index]); });
}

}  // namespace rapt::cpu
