// The score options of a call, as a program.
#pragma once

#include <array>
#include <optional>

#include <rapt/attention.hpp>

#include "core/problem.hpp"

namespace rapt::score {

/// Where the public interface keeps a captured tensor and its gradient.
struct Capture {
  const char* name;
  const char* gradient_name;
  std::optional<View> AttentionInputs::*tensor;
  std::optional<View> AttentionGradients::*gradient;
  bool AttentionOptions::*wants_gradient;
};

inline constexpr std::array kCaptures{
    Capture{"alibi_slopes", "dalibi_slopes", &AttentionInputs::alibi_slopes,
            &AttentionGradients::dalibi_slopes, &AttentionOptions::alibi_gradient}};
static_assert(kCaptures.size() <= kMaxCaptured);

/// Validates the numbers among the score options, and sets `problem.score` and `problem.program`.
void describe(const AttentionInputs& inputs, const AttentionOptions& options, Problem& problem);

}  // namespace rapt::score
