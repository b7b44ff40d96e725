// The layout of `saved`: each row's `RowStats`, then, for a 16-bit output, its residual.
#pragma once

#include <cstddef>

#include "core/problem.hpp"
#include "cuda/kernels/params.hpp"

namespace rapt::cuda {

class Saved {
 public:
  explicit Saved(const Problem& problem)
      : stats_(problem.shape_on(problem.q, problem.heads, 1)),
        residual_(problem.shape_on(
            problem.q, problem.heads,
            problem.type == Scalar::float32 ? 0 : round_up(problem.value_dim, 16))) {}

  [[nodiscard]] std::size_t bytes() const { return stats_bytes() + residual_.elements(); }

  /// Sets `stats` and `residual`, unless `saved` is null.
  void locate(void* saved, RowResults& results) const {
    if (saved == nullptr) return;
    results.stats = contiguous(saved, stats_, Scalar::int64);
    if (residual_.columns == 0) return;
    results.residual =
        contiguous(static_cast<std::byte*>(saved) + stats_bytes(), residual_, Scalar::boolean);
  }

 private:
  [[nodiscard]] i64 stats_bytes() const {
    return round_up(stats_.elements() * i64{sizeof(RowStats)}, 256);
  }

  Shape stats_;
  Shape residual_;
};

}  // namespace rapt::cuda
