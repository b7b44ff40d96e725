// The passes over the scores that give the gradients of what a score program captures.
#pragma once

#include <ostream>
#include <vector>

#include "cuda/attention/schedules.hpp"
#include "cuda/plan/backward.hpp"

namespace rapt::cuda {

/// A launch of a bias-gradient kernel.
template <class Config>
struct BiasGradientPass : BiasGradientPlan {
  Config kernel;
};

/// A pass for each captured tensor, and for each lookup unless the main kernel sums those.
template <class Config>
class CapturedGradients {
 public:
  CapturedGradients() = default;
  CapturedGradients(const Request& request, Config tiles, bool with_lookups) {
    const Problem& problem = request.problem;
    const int end = kByLookup + (with_lookups ? problem.program.lookup_count : 0);
    for (tiles.variable = 0; tiles.variable < end; ++tiles.variable) {
      if (tiles.variable < kByLookup && !problem.differentiates(tiles.variable)) continue;
      const Grid grid = grid_of(tiles, request.limits);
      passes_.push_back(
          {plan_captured_gradient(problem, tiles.queries(), tiles.keys(), grid), tiles});
    }
  }

  [[nodiscard]] int launches() const { return static_cast<int>(passes_.size()); }

  void describe(std::ostream& text) const {
    for (const auto& pass : passes_) {
      const char* name = pass.kernel.variable < kByLookup ? "per-head gradient" : "table gradient";
      describe_kernel(text, name, pass.kernel, pass.blocks);
    }
  }

  /// `launch_pass(pass)` queues a lookup's kernel, which adds to the `TableGradients`.
  /// `into_workspace(pass)` queues any other, and returns its partial sums.
  void launch(const BackwardCall& backward, const auto& launch_pass,
              const auto& into_workspace) const {
    for (const auto& pass : passes_) {
      if (pass.kernel.variable >= kByLookup) {
        launch_pass(pass);
      } else {
        finish(backward, pass.kernel.variable, into_workspace(pass),
               pass.parts * pass.work.part_stride);
      }
    }
  }

 private:
  /// The partial sums lie by part, sequence and head, so a tensor that the sequences share simply
  /// has more of them.
  static void finish(const BackwardCall& backward, int tensor, const float* parts, i64 floats) {
    const Shape shape = backward.problem.captured.at(tensor).value_or(BiasSpec{}).shape;
    const i64 elements = shape.elements();
    if (elements == 0) return;
    const Strided& gradient = backward.gradients.dcaptured.at(tensor);
    const int count = static_cast<int>(floats / elements);
    sum_parts(backward.call, {backward.inputs.guard(), parts, count, elements, 1, gradient, shape},
              /*by_warps=*/true);
  }

  std::vector<BiasGradientPass<Config>> passes_;
};

}  // namespace rapt::cuda
