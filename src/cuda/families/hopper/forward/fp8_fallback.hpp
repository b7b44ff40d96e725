// Runs fp8 queries in the bfloat16 kernel: whole calls, or the heads that fp8 MMAs are too coarse
// for. The device finds those from `RowNorms`, for each sequence and KV head on its own.
//
//   row_norms             marks those heads, and notes whether there are any
//   the fp8 kernel        runs concurrently, and leaves out the heads that are marked in time
//   widen_heads           copies the marked heads to bfloat16
//   the bfloat16 kernel   does the marked heads
//
// If there are none, the last two end after one load.
#pragma once

#include "cuda/attention/tiled_forward.hpp"
#include "cuda/families/hopper/forward/config.hpp"
#include "cuda/kernels/passes/fp8_config.hpp"

namespace rapt::cuda::hopper {

/// With its queries in bfloat16, and its keys and values too if copies of those pay.
Problem widened_problem(const Problem& problem);

/// `forward_config` for such a problem.
ForwardConfig widened_config(const Problem& wide, const DeviceLimits& limits, bool takes_all);

class Fp8Fallback {
 public:
  struct Buffers {
    Schedule schedule;  ///< Of the bfloat16 kernel.
    RowNorms* norms;
    int* any_exceeded;
  };

  explicit Fp8Fallback(const Request& request)
      : Fp8Fallback(request, widened_problem(request.problem)) {}

  /// Comes before the fp8 kernel's other launches.
  [[nodiscard]] Buffers prepare(const ForwardCall& forward) const;

  /// Comes right before the fp8 kernel, which overlaps it, and takes the result as a parameter.
  [[nodiscard]] const RowNorms* measure(const ForwardCall& forward, const Buffers& buffers) const;

  /// Comes after the fp8 kernel has written all its results.
  void redo(const ForwardCall& forward, const Buffers& buffers, KeyOrder order) const;

 private:
  Fp8Fallback(const Request& request, const Problem& wide);

  /// For a kernel with `blocks` CTAs.
  [[nodiscard]] HeadParts parts(const ForwardCall& forward, const Buffers& buffers, int blocks,
                                int fewest) const;

  TiledForward<ForwardConfig> pass_;
  TiledWork rows_;  ///< The same tiles of queries, but each of one head.
  int multiprocessors_;
  bool
      dynamic_;  ///< In place of that of `pass_`, which would launch a kernel to clear the counter.
};

}  // namespace rapt::cuda::hopper
