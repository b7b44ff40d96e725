// Chooses the kernels for sequences whose keys all fit one tile, and divides their work.
#pragma once

#include <iosfwd>
#include <optional>
#include <vector>

#include "core/problem.hpp"
#include "cuda/kernels/passes/config.hpp"
#include "cuda/families/short/config.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

inline constexpr few_keys::GatherBiasConfig kGatherBiasConfig;

template <class Config>
struct ShortPass {
  Config kernel;
  Schedule schedule;  ///< Without its pointers.
  StaticSchedule shares;
  int early_blocks = 0;  ///< As in the kernel's parameters.
};

/// A pass that is empty here is left to the kernels for any length.
struct ShortChoice {
  std::optional<ShortPass<few_keys::ForwardConfig>> forward;
  std::optional<ShortPass<few_keys::BackwardConfig>> backward;
  few_keys::SumSplitsConfig sum_splits;  ///< If backward has splits.
  /// In a ragged batch: the sequences that these kernels take. The others run too, for the rest.
  std::optional<LengthLimits> only;
  /// Forward fills `saved` for these sequences, since backward may be one that reads it.
  bool saves = true;

  [[nodiscard]] bool tiles_bias() const {
    return (forward && forward->kernel.bias_tile().bytes() > 0) ||
           (backward && backward->kernel.bias_tile().bytes() > 0);
  }
  [[nodiscard]] bool does_all_forward() const { return forward && !only; }
  [[nodiscard]] bool does_all_backward() const { return backward && !only; }
};

ShortChoice choose_short(const Problem& problem, const DeviceLimits& limits);

/// The specs borrow from the choice.
void list_kernels(const ShortChoice& choice, std::vector<KernelSpec>& specs);

void describe_short(std::ostream& text, const ShortChoice& choice);

}  // namespace rapt::cuda
