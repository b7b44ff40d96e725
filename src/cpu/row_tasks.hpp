// How operations on rows divide their work among threads.
#pragma once

#include <algorithm>

#include "cpu/parallel.hpp"
#include "cpu/rows.hpp"

namespace rapt::cpu {

/// The rows of one task, at least `least`. They do not depend on the number of threads.
inline i64 task_rows(const RowRule& rule, int least) {
  constexpr int kMostTasks = 256;
  constexpr int kLeastElements = 8192;
  return std::max<i64>(
      {least, ceil_div(rule.rows, kMostTasks), kLeastElements / std::max(rule.width, 1)});
}

inline int row_threads(const RowRule& rule, const Context& context) {
  // An element costs about as much as this many multiply-adds of a GEMM.
  constexpr double kOperationsPerElement = 8;
  return thread_count(context, kOperationsPerElement * static_cast<double>(rule.rows) * rule.width);
}

/// The `count` elements of the row that starts at element `offset`.
inline Elements elements_at(const RowTensor& tensor, i64 offset, int count) {
  return Elements::of({.data = tensor.data, .column = tensor.column, .type = tensor.type}, offset,
                      count);
}

inline Elements elements_of(const RowTensor& tensor, i64 row, int count) {
  return elements_at(tensor, tensor.rows(row), count);
}

}  // namespace rapt::cpu
