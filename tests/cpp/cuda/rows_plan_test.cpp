// What every plan of a row operation must satisfy, on GPUs that need not be present.
#include <set>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "cuda/plan/rows.hpp"

namespace rapt::cuda {
namespace {

constexpr DeviceLimits kHopper{90, 132, 227 * 1024, 50 << 20};
constexpr DeviceLimits kSmallAmpere{86, 84, 99 * 1024, 6 << 20};
constexpr DeviceLimits kSmallWithClusters{120, 20, 99 * 1024, 24 << 20};

RowProblem problem_of(RowOperation operation, Scalar type, Scalar parameter_type, int width) {
  RowProblem problem;
  problem.operation = operation;
  problem.type = type;
  problem.rule = {.rows = 10007, .width = width};
  if (operation != RowOperation::softmax) {
    problem.weight = problem.bias = parameter_type;
    problem.weight_gradient = problem.bias_gradient = true;
    problem.from_output = width % 3 == 0;
    if (width % 5 < 2) problem.residual = parameter_type;
    problem.sum_gradient = problem.residual.has_value();
    if (width % 7 < 2 && !problem.from_output) {
      problem.scale = problem.shift = parameter_type;
      problem.scale_gradient = problem.shift_gradient = true;
      problem.rule.samples = 1 + width % 200;
      problem.rule.sample_rows = 307;
      problem.rule.rows = problem.rule.samples * problem.rule.sample_rows;
    }
  }
  return problem;
}

void expect_sound(const RowsPlan& plan, const RowRule& rule, const DeviceLimits& limits) {
  const RowsConfig& config = plan.main;
  const RowTiling& tiling = config.tiling;
  const int columns = config.vector_columns();
  for (int row = 0; row < columns; ++row) {
    const int misalignment = row * rule.width % columns;
    ASSERT_GE(plan.segments * config.segment_columns() - misalignment, rule.width);
  }
  ASSERT_EQ(config.threads() % 32, 0);
  ASSERT_LE(config.threads() * tiling.ctas_per_sm, 1536);
  ASSERT_LE(config.shared_bytes(), limits.shared_bytes);
  ASSERT_LE(tiling.cluster, limits.architecture >= 90 ? RowsConfig::kMaxCluster : 1);
  ASSERT_EQ(plan.reduce.has_value(), plan.segments > tiling.cluster);
  ASSERT_TRUE(plan.segments == 1 || (tiling.row_threads > 32 && tiling.cta_rows == 1));

  const StaticSchedule& groups = plan.groups;
  i64 work_tiles = 0;
  for (u32 group = 0; group < groups.blocks(); ++group) {
    const i64 first = groups.first(group);
    const i64 own = ceil_div(groups.end(group) - first, groups.stride(group));
    ASSERT_TRUE(own == 1 || (tiling.stages > 0 && own > 1));
    if (config.keeps_columns() && own > 1) {
      ASSERT_EQ(i64{groups.stride(group)} * tiling.cta_rows * rule.width % columns, 0)
          << "a thread's rows must have one misalignment";
    }
    work_tiles += own;
  }
  ASSERT_EQ(work_tiles, ceil_div(rule.rows / plan.samples, tiling.cta_rows));
  ASSERT_TRUE(!config.sums_columns() || tiling.stages > 0);
}

TEST(RowsPlan, CoversEveryWidthWithinTheLimits) {
  for (int width = 1; width < 5000000; width += 1 + width / 37) {
    for (const RowOperation operation : {RowOperation::softmax, RowOperation::layer_norm}) {
      for (const auto& [type, parameter_type] : {std::pair{Scalar::bfloat16, Scalar::bfloat16},
                                                 {Scalar::float16, Scalar::float32},
                                                 {Scalar::float32, Scalar::float32}}) {
        const RowProblem problem = problem_of(operation, type, parameter_type, width);
        for (const DeviceLimits& limits : {kHopper, kSmallAmpere, kSmallWithClusters}) {
          for (const Direction direction : {Direction::forward, Direction::backward}) {
            const RowsPlan plan = plan_rows(problem, direction, limits);
            ASSERT_NO_FATAL_FAILURE(expect_sound(plan, problem.rule, limits))
                << "width " << width << ": " << describe(plan);
          }
        }
      }
    }
  }
}

TEST(RowsPlan, ThousandsOfWidthsShareAFewKernels) {
  std::set<std::vector<std::byte>> kernels;
  for (int width = 1; width <= 8192; ++width) {
    const RowsPlan plan = plan_rows(problem_of(RowOperation::softmax, Scalar::bfloat16, {}, width),
                                    Direction::forward, kHopper);
    for (const KernelSpec& spec : kernels_of(plan)) {
      kernels.emplace(spec.config.begin(), spec.config.end());
    }
  }
  EXPECT_LE(kernels.size(), 50);
}

TEST(RowsPlan, OnlyATensorOfAnotherAlignmentIsMovedElementByElement) {
  const RowProblem problem = problem_of(RowOperation::softmax, Scalar::bfloat16, {}, 77);
  const RowsConfig planned = plan_rows(problem, Direction::forward, kHopper).main;
  alignas(16) u16 memory[2];
  const auto fitted = [&](u16* data, i64 row_stride) {
    RowOperands operands{.values = {.data = data, .rows = {}, .column = 1},
                         .result = {.data = memory, .rows = {}, .column = 1}};
    operands.values.rows.add_axis(problem.rule.rows, row_stride);
    operands.result.rows.add_axis(problem.rule.rows, 77);
    return fit_to_layout(planned, problem.rule, operands).elementwise;
  };
  EXPECT_EQ(fitted(memory, 77), Elementwise{});
  EXPECT_EQ(fitted(memory, 77 + 8), Elementwise{});
  EXPECT_EQ(fitted(memory, 80), Elementwise{.values = true});
  EXPECT_EQ(fitted(memory + 1, 77), Elementwise{.values = true});
}

TEST(RowsPlan, EdgesAreJoinedOnlyInAContiguousResult) {
  const RowProblem problem =
      problem_of(RowOperation::layer_norm, Scalar::bfloat16, Scalar::bfloat16, 77);
  const RowsConfig planned = plan_rows(problem, Direction::forward, kHopper).main;
  for (const int row_stride : {77, 77 + 8, 80}) {
    RowOperands operands{.result = {.rows = {}, .column = 1}};
    operands.result.rows.add_axis(problem.rule.rows, row_stride);
    EXPECT_EQ(fit_to_layout(planned, problem.rule, operands).joins_edges, row_stride == 77);
  }
}

}  // namespace
}  // namespace rapt::cuda
