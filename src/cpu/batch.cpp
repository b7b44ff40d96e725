#include "cpu/batch.hpp"

#include <algorithm>
#include <functional>

#include "core/backend.hpp"
#include "cpu/bad_lengths.hpp"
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

}  // namespace

Batch::Batch(const Problem& problem, const Operands& operands, const Context& context)
    : call_{problem, operands, operands.mask_bits, gemm_kind_for(active_isa(), problem.type)} {
  find_sequences();

  double operations = 0;
  by_size_.reserve(sequences_.size());
  for (const Sequence& sequence : sequences_) {
    by_size_.push_back(&sequence);
    operations += cost_of(sequence);
  }
  threads_ =
      thread_count(context, operations * problem.heads * (problem.head_dim + problem.value_dim));
  if (problem.varlen()) {
    std::ranges::sort(by_size_, std::greater{},
                      [](const Sequence* sequence) { return cost_of(*sequence); });
  }

  if (operands.mask.present) {
    call_.mask.shape = without_repeats(call_.mask.shape, operands.mask);
    mask_words_.resize(ceil_div(call_.mask.bytes(), sizeof(u32)));
    call_.mask.data = mask_words_.data();
    pack_mask(operands.mask, call_.mask, context);
  }
}

void Batch::find_sequences() {
  const BatchLayout& layout = call_.operands.batch;
  const auto note_gaps = [](std::vector<Gap>& gaps, BatchIndex batch, const OwnedRows& owned) {
    for (const Range rows :
         {Range{owned.all.begin, owned.used.begin}, Range{owned.used.end, owned.all.end}}) {
      if (!rows.empty()) gaps.push_back({batch, rows});
    }
  };
  sequences_.reserve(layout.sequences);
  int q_floor = 0;
  int k_floor = 0;
  for (int index = 0; index < layout.sequences; ++index) {
    const BatchIndex batch = layout.batch_of(index);
    const bool last = index == layout.sequences - 1;
    const OwnedRows queries =
        checked_rows(layout.q, {"cu_seqlens_q", "seqlens_q"}, index, batch, q_floor, last);
    const OwnedRows keys =
        checked_rows(layout.k, {"cu_seqlens_k", "seqlens_k"}, index, batch, k_floor, last);
    check_pages(call_.operands.pages, index, batch, keys.used);
    q_floor = queries.all.end;
    k_floor = keys.all.end;
    sequences_.push_back(layout.sequence(index, queries.used, keys.used));
    note_gaps(q_gaps_, batch, queries);
    note_gaps(k_gaps_, batch, keys);
  }
}

template <class T>
void Batch::fill(const std::vector<Gap>& gaps, const Strided& tensor, int heads, int columns,
                 T value) const {
  parallel_for(std::ssize(gaps), threads_, [&](i64 index, int /*thread*/) {
    const auto [batch, rows] = gaps[index];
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

void Batch::clear(const std::vector<Gap>& gaps, const Strided& tensor, int heads,
                  int columns) const {
  if (tensor.type == Scalar::float32) {
    fill(gaps, tensor, heads, columns, 0.0F);
  } else {
    fill(gaps, tensor, heads, columns, u16{0});
  }
}

void Batch::clear_unused_queries(const Strided& tensor, int columns) const {
  clear(q_gaps_, tensor, call_.problem.heads, columns);
}

void Batch::clear_unused_keys(const Strided& tensor, int columns) const {
  clear(k_gaps_, tensor, call_.problem.kv_heads, columns);
}

void Batch::clear_unused_lse() const {
  const Strided& lse = call_.operands.lse;
  if (lse.column != 0) clear_unused_queries(lse, kLseTerms);
  if (lse.present) fill(q_gaps_, lse, call_.problem.heads, 1, -kInfinity);
}

}  // namespace rapt::cpu
