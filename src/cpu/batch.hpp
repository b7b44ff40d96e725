// What a call works out before its tasks run: where the sequences lie, and the mask as bits.
#pragma once

#include <vector>

#include "cpu/parallel.hpp"
#include "cpu/tasks.hpp"

namespace rapt::cpu {

class Batch {
 public:
  /// Throws if a length, an offset or a page number is bad.
  Batch(const Problem& problem, const Operands& operands, const Context& context);

  /// Longest first, so that no thread is left alone with a long sequence at the end.
  [[nodiscard]] const std::vector<const Sequence*>& by_size() const { return by_size_; }
  [[nodiscard]] const Sequence& operator[](i64 index) const { return sequences_[index]; }
  [[nodiscard]] const Call& call() const { return call_; }
  [[nodiscard]] int threads() const { return threads_; }

  /// Fills the rows that no sequence uses, in a tensor of query rows or of key rows.
  void clear_unused_queries(const Strided& tensor, int columns) const;
  void clear_unused_keys(const Strided& tensor, int columns) const;
  void clear_unused_lse() const;

 private:
  /// Rows of one side that lie before, between or after the used ones.
  struct Gap {
    BatchIndex batch;
    Range rows;
  };

  void find_sequences();
  template <class T>
  void fill(const std::vector<Gap>& gaps, const Strided& tensor, int heads, int columns,
            T value) const;
  void clear(const std::vector<Gap>& gaps, const Strided& tensor, int heads, int columns) const;

  Call call_;
  std::vector<Sequence> sequences_;
  std::vector<const Sequence*> by_size_;
  std::vector<Gap> q_gaps_;
  std::vector<Gap> k_gaps_;
  std::vector<u32> mask_words_;
  int threads_ = 1;
};

void forward(const Batch& batch);
void backward(const Batch& batch, const GradientOperands& gradients);

}  // namespace rapt::cpu
