// How softmax and the norms run on a GPU: pure functions of the problem and the device's limits.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/row_backend.hpp"
#include "cuda/kernels/rows/config.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

inline constexpr ColumnSumsConfig kColumnSums{.warps = 8};
inline constexpr ColumnSumsConfig kSampleSums{.warps = 8, .by_sample = 1};

enum class Direction : u8 { forward, backward };

/// The launches of one direction.
struct RowsPlan {
  std::optional<RowsConfig> reduce;  ///< Runs first, for rows that take two passes.
  RowsConfig main;
  int segments = 1;       ///< CTAs on one row.
  StaticSchedule groups;  ///< Of the main launch. A group is the CTAs on the same rows.
  i64 samples = 1;        ///< How often `groups` is repeated.

  // The workspace holds the partials, then the column sums of each parameter that has a gradient.
  std::size_t partial_bytes = 0;
  std::size_t sum_bytes = 0;

  [[nodiscard]] std::size_t workspace_bytes() const {
    return partial_bytes + sum_bytes * (int{main.weight_gradient} + int{main.bias_gradient} +
                                        int{main.scale_gradient} + int{main.shift_gradient});
  }
};

RowsPlan plan_rows(const RowProblem& problem, Direction direction, const DeviceLimits& limits);

/// For any row kernel. `config` has its type and options.
RowsPlan plan_rows(RowsConfig config, const RowRule& rule, const DeviceLimits& limits);

/// The tiling of a planned kernel that is not persistent, after options were added to `config`.
RowTiling retune_occupancy(const RowsConfig& config, const DeviceLimits& limits);

/// Schedules the work tiles on groups of CTAs, of which the GPU holds `resident` at once.
void schedule_rows(RowsPlan& plan, const RowRule& rule, int resident);

/// `config`, adapted to where these tensors lie.
RowsConfig fit_to_layout(RowsConfig config, const RowRule& rule, const RowOperands& operands);

/// One configuration serves every row kernel, so it does not name its file itself.
KernelSpec spec_of(const RowsConfig& config);

/// All that contiguous tensors need, the main kernel first. The specs borrow from `plan`.
std::vector<KernelSpec> kernels_of(const RowsPlan& plan);

std::string describe(const RowsPlan& plan);

}  // namespace rapt::cuda
