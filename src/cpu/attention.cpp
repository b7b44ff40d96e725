// The CPU back end of attention. It finds the sequences of a call, runs a pass over them, and fills
// the rows that no sequence uses.
#include <algorithm>
#include <functional>
#include <string>

#include "core/backend.hpp"
#include "cpu/bad_lengths.hpp"
#include "cpu/batch.hpp"
#include "rules/lse.hpp"

namespace rapt::cpu {
namespace {

/// A broadcast axis of the mask is packed only once.
Shape without_repeats(Shape shape, const Strided& view) {
  const auto extent = [](int size, i64 stride) { return stride == 0 ? min(size, 1) : size; };
  return {extent(shape.outer, view.outer), extent(shape.inner, view.inner),
          extent(shape.heads, view.head), extent(shape.rows, view.row),
          extent(shape.columns, view.column)};
}

void check_complete(const SparseMask& mask) {
  const std::span faults(mask.at<const int>(mask.faults_at()), mask.grid.shape.matrices());
  if (std::ranges::any_of(faults, std::identity{})) {
    fail(Error::Kind::lengths, "mask is a block mask that could not be built: an index was out of ",
         "range, or its buffer was too small");
  }
}

void add_gaps(std::vector<Gap>& gaps, BatchIndex batch, int heads, const OwnedRows& owned) {
  for (const Range rows :
       {Range{owned.all.begin, owned.used.begin}, Range{owned.used.end, owned.all.end}}) {
    if (!rows.empty()) gaps.push_back({batch, heads, rows});
  }
}

template <class T>
void fill(const std::vector<Gap>& gaps, const Strided& tensor, int columns, T value, int threads) {
  parallel_for(std::ssize(gaps), threads, [&](i64 index, int /*thread*/) {
    const auto [batch, heads, rows] = gaps[index];
    for (int row = rows.begin; row < rows.end; ++row) {
      for (int head = 0; head < heads; ++head) {
        T* first = tensor.at<T>(tensor.offset(batch, head, row));
        if (tensor.column == 1) {
          std::fill_n(first, columns, value);
        } else {
          for (int column = 0; column < columns; ++column) first[column * tensor.column] = value;
        }
      }
    }
  });
}

/// Scratch memory depends on the threads and the lengths of a call, so it comes from the heap.
class Attention final : public Backend {
 public:
  explicit Attention(const Problem& problem) : problem_(problem), isa_(active_isa()) {}

  [[nodiscard]] std::size_t saved_bytes() const override { return Call::saved_bytes(problem_); }
  [[nodiscard]] std::size_t forward_workspace_bytes(const Operands* /*operands*/) const override {
    return 0;
  }
  [[nodiscard]] std::size_t backward_workspace_bytes(
      const Operands* /*operands*/, const GradientOperands* /*gradients*/) const override {
    return 0;
  }

  [[nodiscard]] std::string explain() const override {
    const bool pairs = gemm_kind_for(isa_, problem_.type) != GemmKind::floats;
    const std::string side = std::to_string(kTile);
    return "cpu: " + std::string(name_of(isa_)) +
           " kernels, the widest that this processor runs and RAPT_CPU_ISA allows; tiles of " +
           side + " queries by " + side + " keys; GEMMs in " + (pairs ? "bfloat16" : "float32") +
           ", accumulated in float32" +
           (problem_.chosen ? "; a tile has the heads of one query, and keys from its list" : "");
  }

  [[nodiscard]] std::string_view forward_family(bool /*with_lse*/) const override { return "cpu"; }
  [[nodiscard]] std::string_view backward_family() const override { return "cpu"; }

  void forward(const Operands& operands, const Context& context) const override {
    const Batch batch(problem_, operands, context);
    cpu::forward(batch);
    clear(batch.q_gaps, operands.out, problem_.value_dim, batch.threads);
    if (operands.lse.column != 0) clear(batch.q_gaps, operands.lse, kLseTerms, batch.threads);
    for (const Strided& result : {operands.lse, operands.max_scores}) {
      if (result.present) fill(batch.q_gaps, result, 1, -kInfinity, batch.threads);
    }
  }

  void backward(const Operands& operands, const GradientOperands& gradients,
                const Context& context) const override {
    const Batch batch(problem_, operands, context);
    cpu::backward(batch, gradients);
    clear(batch.q_gaps, gradients.dq, problem_.head_dim, batch.threads);
    clear(batch.k_gaps, gradients.dk, problem_.head_dim, batch.threads);
    clear(batch.k_gaps, gradients.dv, problem_.value_dim, batch.threads);
  }

 private:
  Problem problem_;
  Isa isa_;
};

}  // namespace

void clear(const std::vector<Gap>& gaps, const Strided& tensor, int columns, int threads) {
  if (tensor.type == Scalar::float32) return fill(gaps, tensor, columns, 0.0F, threads);
  fill(gaps, tensor, columns, u16{0}, threads);
}

Batch::Batch(const Problem& problem, const Operands& operands, const Context& context)
    : call{problem, operands, operands.mask_bits, gemm_kind_for(active_isa(), problem.type)} {
  const BatchLayout& layout = operands.batch;
  sequences.reserve(layout.sequences);  // `by_size` points into it.
  by_size.reserve(layout.sequences);
  OwnedRows queries;
  OwnedRows keys;
  double scores = 0;
  for (int index = 0; index < layout.sequences; ++index) {
    const BatchIndex batch = layout.batch_of(index);
    const bool last = index == layout.sequences - 1;
    queries =
        checked_rows(layout.q, {"cu_seqlens_q", "seqlens_q"}, index, batch, queries.all.end, last);
    keys = checked_rows(layout.k, {"cu_seqlens_k", "seqlens_k"}, index, batch, keys.all.end, last);
    check_pages(operands.pages, index, batch, keys.used);
    add_gaps(q_gaps, batch, problem.heads, queries);
    add_gaps(k_gaps, batch, problem.kv_heads, keys);
    sequences.push_back(layout.sequence(index, queries.used, keys.used));
    if (problem.chosen) {
      check_lists(operands.key_indices, *problem.chosen, sequences.back(), problem.kv_heads);
    }
    by_size.push_back(&sequences.back());
    scores += cost_of(sequences.back());
  }
  threads = thread_count(context, scores * problem.heads * (problem.head_dim + problem.value_dim));
  if (problem.varlen()) {
    std::ranges::sort(by_size, std::greater{},
                      [](const Sequence* sequence) { return cost_of(*sequence); });
  }

  if (problem.sparse_mask) check_complete({call.mask});
  if (operands.mask.present) {
    call.mask.shape = without_repeats(call.mask.shape, operands.mask);
    mask_words.resize(ceil_div(call.mask.bytes(), sizeof(u32)));
    call.mask.data = mask_words.data();
    pack_mask(operands.mask, call.mask, context);
  }
}

std::unique_ptr<Backend> plan_attention(const Problem& problem) {
  return std::make_unique<Attention>(problem);
}

}  // namespace rapt::cpu
