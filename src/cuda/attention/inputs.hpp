// What forward and backward both have to set up before their main kernels.
#pragma once

#include "cuda/attention/call.hpp"
#include "cuda/plan/attention.hpp"

namespace rapt::cuda {

/// The extents of the problem's large tensors, and of their gradients.
struct Shapes {
  explicit Shapes(const Problem& problem);

  Shape q;
  Shape k;
  Shape v;
  Shape out;
};

/// The layout of `saved`: each row's `RowStats`, then its residual.
class Saved {
 public:
  explicit Saved(const Problem& problem);

  [[nodiscard]] std::size_t bytes() const;
  /// Sets `stats` and `residual`, unless `saved` is null.
  void locate(void* saved, RowResults& results) const;

 private:
  [[nodiscard]] i64 stats_bytes() const;

  Shape stats_;
  Shape residual_;
};

/// q, k, v and the score options, in the form that the kernels read: staged where their layout
/// demands it, and with the mask packed.
class Inputs {
 public:
  Inputs(Call& call, const Problem& problem, const Operands& operands);

  /// Fills in the `q`, `k`, `v`, `bias` and `scores` of a kernel's parameters.
  template <class Config, class Params>
  void bind(const Config& config, Params& params) {
    params.q = call_.map(q_, config.head_dim, config.q_tile());
    params.k = call_.map(k_, config.head_dim, config.k_tile());
    params.v = call_.map(v_, config.value_dim, config.v_tile());
    params.scores = scores_;
    for (int which = 0; which < 2; ++which) {
      if (config.scores.bias[which].access == BiasAccess::tiled) {
        params.bias = map_bias(which, config.bias_tile());
      }
    }
  }

  [[nodiscard]] const ScoreParams& scores() const { return scores_; }

 private:
  hopper::MappedTensor map_bias(int which, const TileShape& tile);

  Call& call_;
  const Problem& problem_;
  Strided q_;
  Strided k_;
  Strided v_;
  ScoreParams scores_;
  std::array<Strided, 2> aligned_bias_;
};

void launch_pack_mask(const Call& call, const Strided& mask, const MaskBits& bits);

/// The one sequence that stands for all in a batch that is not ragged.
Sequence common_sequence(const Problem& problem, const Operands& operands);

/// The schedule of `work`, with room in the workspace for its table, which `table` then describes.
Schedule place_schedule(Call& call, const TiledWork& work, const Sequence& common,
                        TileTable& table);

}  // namespace rapt::cuda
