// How softmax and the norms run on a GPU: pure functions of the problem and the device's limits.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "core/row_backend.hpp"
#include "cuda/kernels/rows/config.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt::cuda {

enum class Direction : u8 { forward, backward };

/// The launches of one direction.
struct RowsPlan {
  std::optional<RowsConfig> summarise;  ///< Runs first, for rows that take two passes.
  RowsConfig main;
  int segments = 1;       ///< Blocks on one row.
  StaticSchedule groups;  ///< Of the main launch.

  // The workspace holds the summaries, and then the sums for each parameter that has a gradient.
  std::size_t summary_bytes = 0;
  std::size_t sum_bytes = 0;

  [[nodiscard]] std::size_t workspace_bytes() const {
    return summary_bytes + sum_bytes * (int{main.weight_gradient} + int{main.bias_gradient});
  }
};

RowsPlan plan_rows(const RowProblem& problem, Direction direction, const DeviceLimits& limits);

/// Shares the rows among groups, of which the GPU holds `resident` at once.
void share_rows(RowsPlan& plan, const RowRule& rule, int resident);

/// `config`, adapted to where these tensors lie.
RowsConfig fit_to_layout(RowsConfig config, const RowRule& rule, const RowOperands& operands);

std::string describe(const RowsPlan& plan);

}  // namespace rapt::cuda
