// The launch parameters of the cross-entropy kernels. The two main ones have a `RowsConfig`.
#pragma once

#include "cuda/kernels/rows/config.hpp"
#include "rules/cross_entropy.hpp"

namespace rapt::cuda {

struct LossParams {
  RowsParams rows;  ///< `segments` is the number of CTAs that share the segments of a row.
  LossRule rule;
  LossTerms* terms = nullptr;  ///< One for each row, in a forward pass that reduces.
  int* status = nullptr;

  void declare(auto& access) const {
    rows.declare(access);
    access.reads(rule.target.data, rule.weight.data);
    access.writes(terms, status);
    if (rows.operands.result.data != nullptr) {
      access.reads(rule.loss.data, rule.saved, rule.divisor);
    } else {
      access.writes(rule.loss.data, rule.saved, rule.divisor);
    }
  }
};

/// The kernel that adds up the rows' losses.
struct SumLossesConfig {
  static constexpr const char* kSource = "cuda/kernels/rows/sum_losses.cu";
  static constexpr const char* kEntry = "rapt_sum_losses";
  static constexpr int kThreads = 1024;
  /// One CTA adds up this many. More take a first launch, which leaves one sum for each CTA.
  static constexpr int kTermsPerCta = 32 * kThreads;
  int unused = 0;  ///< A configuration has at least one word.
};

struct SumLossesParams {
  LossRule rule;
  const LossTerms* terms = nullptr;
  const LossTotal* earlier = nullptr;  ///< In place of `terms`, after a first launch.
  i64 count = 0;
  LossTotal* totals = nullptr;  ///< One for each CTA. Null in the last launch, which has one CTA.

  void declare(auto& access) const {
    access.ignores(rule.target.data, rule.weight.data, rule.saved);
    access.reads(terms, earlier);
    access.writes(totals, rule.loss.data, rule.divisor);
  }
};

}  // namespace rapt::cuda
