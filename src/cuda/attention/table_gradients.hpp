// The memory in which kernels sum the gradients of a score function's tables, and its rounding.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "cuda/attention/schedules.hpp"
#include "cuda/kernels/gradient_params.hpp"

namespace rapt::cuda {

class TableGradients {
 public:
  /// Queues the clearing of the sums, which no launch can overlap.
  explicit TableGradients(const BackwardCall& backward) : backward_(backward) {
    const Problem& problem = backward.problem;
    std::array<i64, kMaxTables + 1> starts{};
    for (int table = 0; table < kMaxTables; ++table) {
      const TableSpec spec = problem.tables.at(table).value_or(TableSpec{});
      if (spec.gradient) tables_.at(table) = layout_of(spec, problem.deterministic);
      starts.at(table + 1) = starts.at(table) + tables_.at(table).pitch * tables_.at(table).copies;
    }
    if (starts.back() == 0) return;
    u64* const words = backward.call.take<u64>(starts.back());
    backward.call.clear(words, starts.back() * sizeof(u64));
    for (int table = 0; table < kMaxTables; ++table)
      tables_.at(table).data = words + starts.at(table);
  }

  [[nodiscard]] LookupSums sums() const {
    const ScoreProgram& program = backward_.problem.program;
    LookupSums sums;
    for (int i = 0; i < program.lookup_count; ++i)
      sums.of[i] = tables_.at(program.lookups[i].table);
    return sums;
  }

  /// Writes the gradients, after the kernels that add to the sums.
  void finish() const {
    for (int table = 0; table < kMaxTables; ++table) {
      const auto& spec = backward_.problem.tables.at(table);
      if (!spec || !spec->gradient) continue;
      const Shape shape{.columns = spec->elements};
      const SumPartsParams params{
          .guard = backward_.inputs.guard(),
          .sum = contiguous(backward_.gradients.dtables.at(table), shape, spec->type),
          .shape = shape,
          .table = tables_.at(table)};
      backward_.call.launch(SumPartsConfig{.scattered = 1}, params,
                            ceil_div(i64{spec->elements}, SumPartsConfig::kThreads));
    }
  }

 private:
  /// Atomic adds to one line of the cache take turns, so a small table has several copies.
  static ScatterSum layout_of(const TableSpec& spec, bool exact) {
    constexpr i64 kLineWords = 16;
    constexpr i64 kMostWords = 1 << 17;
    constexpr i64 kMostCopies = 32;
    const i64 pitch = round_up(i64{spec.elements} * ScatterSum::words(exact), kLineWords);
    const i64 copies = std::clamp<i64>(kMostWords / pitch, 1, kMostCopies);
    return {nullptr, exact, static_cast<int>(std::bit_floor<u64>(copies)), pitch};
  }

  const BackwardCall& backward_;
  std::array<ScatterSum, kMaxTables> tables_;
};

}  // namespace rapt::cuda
