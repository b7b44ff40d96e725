// A norm that adds a residual or mixes types. Each row is converted to floats that stay in the
// cache, and goes through the float32 kernel.
#pragma once

#include <algorithm>
#include <functional>

#include "cpu/row_tasks.hpp"

namespace rapt::cpu {

/// Each holds a row of floats.
struct Staging {
  float* values;
  float* dy;
  float* addend;
  float* result;
};

/// Runs `task`, forward or backward.
inline void run_staged(const RowTask& task, const Staging& staging,
                       void (*kernel)(const RowTask&)) {
  const RowKernels kernels = row_kernels();
  const RowOperands& given = task.operands;
  const int width = task.problem.rule.width;
  const bool backward = given.dy.data != nullptr;
  RowProblem in_floats = task.problem;
  in_floats.type = Scalar::float32;
  const auto one_row = [](float* data) { return RowTensor{.data = data, .rows = {}, .column = 1}; };
  const RowOperands staged{.values = one_row(staging.values),
                           .dy = one_row(backward ? staging.dy : nullptr),
                           .result = one_row(staging.result),
                           .statistics = given.statistics};
  RowTask each{.problem = in_floats,
               .operands = staged,
               .weight = task.weight,
               .bias = task.bias,
               .weight_sums = task.weight_sums,
               .bias_sums = task.bias_sums};
  std::ranges::copy(task.scratch, each.scratch);

  for (i64 row = task.begin; row < task.end; ++row) {
    const auto load = [&](const RowTensor& from, float* to) {
      kernels.load_floats(elements_of(from, row, width), to);
    };
    const auto add_and_store = [&](float* total) {
      if (given.addend.data != nullptr) {
        load(given.addend, staging.addend);
        std::transform(total, total + width, staging.addend, total, std::plus{});
      }
      if (given.sum.data != nullptr)
        kernels.store_floats(total, elements_of(given.sum, row, width));
    };
    load(given.values, staging.values);
    if (backward) {
      load(given.dy, staging.dy);
    } else if (given.addend.data != nullptr) {
      add_and_store(staging.values);
      // Backward has only the rounded sum to go by.
      if (given.sum.type != Scalar::float32) load(given.sum, staging.values);
    }
    each.begin = row;
    each.end = row + 1;
    kernel(each);
    if (backward) add_and_store(staging.result);
    kernels.store_floats(staging.result, elements_of(given.result, row, width));
  }
}

}  // namespace rapt::cpu
