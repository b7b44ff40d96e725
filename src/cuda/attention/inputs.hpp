// Brings the inputs into the form that the kernels read.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "cuda/attention/staging.hpp"
#include "cuda/plan/scores.hpp"

namespace rapt::cuda {

/// The extents of the problem's large tensors, and of their gradients.
struct Shapes {
  explicit Shapes(const Problem& problem);

  Shape q;
  Shape k;
  Shape v;
  Shape out;
};

/// Copies what has a layout that the kernels cannot read, packs the mask, and converts float32
/// to hi and lo terms.
class Inputs {
 public:
  /// `dout` is absent in forward.
  Inputs(Call& call, const Problem& problem, const Operands& operands, const Strided& dout);

  /// Calls `launch(scheme)` for each of one or two schemes, which share their workspace.
  template <class Schemes, class Launch>
  void for_each_scheme(const Schemes& schemes, Launch launch) {
    if (schemes.size() > 1) {
      too_wide_ = call_.take<TooWide>(1);
      call_.clear(too_wide_, sizeof(TooWide));
    }
    const Workspace::Mark mark = call_.mark();
    to_hi_lo(schemes.front().terms, {}, guard_on(offsetof(TooWide, any), 0));
    launch(schemes.front());
    if (schemes.size() == 1) return;
    call_.give_back(mark);
    const Guard wide = guard_on(offsetof(TooWide, any), 1);
    to_hi_lo(schemes.back().terms, wide, wide);
    launch(schemes.back());
  }

  /// The same inputs, for kernels of the wide-range scheme that run only if it has this cause.
  [[nodiscard]] Inputs only_for(TooWide::Cause cause) const {
    Inputs same = *this;
    same.guard_ = guard_on(offsetof(TooWide, cause), static_cast<int>(cause));
    return same;
  }

  /// Copies the bias now, if this kernel will need a copy. Otherwise `bind` does, which would come
  /// between the kernel and a kernel that it could have overlapped.
  template <class Config>
  void stage_bias_for(const Config& config) {
    for (int which = 0; which < 2; ++which) {
      if (config.scores.bias[which].access == BiasAccess::tiled) aligned_bias(which);
    }
  }

  /// Fills in the inputs among a kernel's parameters.
  template <class Config, class Params>
  void bind(const Config& config, Params& params) {
    params.q = sources_[kQ];
    params.k = sources_[kK];
    params.v = sources_[kV];
    params.scores = scores_;
    params.guard = guard_;
    params.pages = operands_.pages;
    std::ranges::copy(operands_.descale, params.descale);
    params.group = problem_.group();
    if constexpr (requires { params.dout; }) params.dout = sources_[kDout];
    if constexpr (requires { config.q_tile(); }) {
      map_source(call_, params.q, terms_ * config.head_dim, config.q_tile());
      const auto map_cached = [&](Source& source, int columns, TileShape tile) {
        if constexpr (requires { config.gathers(); }) {
          if (config.gathers()) return;
          tile = config.box(tile);
        }
        map_source(call_, source, terms_ * padded_columns(columns), tile);
      };
      map_cached(params.k, problem_.head_dim, config.k_tile());
      map_cached(params.v, problem_.value_dim, config.v_tile());
      if constexpr (requires { params.dout; }) {
        map_source(call_, params.dout, terms_ * config.value_dim, config.dout_tile());
      }
      for (int which = 0; which < 2; ++which) {
        if (config.scores.bias[which].access == BiasAccess::tiled) {
          params.bias = {.layout = aligned_bias(which)};
          const int columns = problem_.bias.at(which).value_or(BiasSpec{}).shape.columns;
          map_source(call_, params.bias, columns, config.bias_tile());
        }
      }
    }
  }

  [[nodiscard]] const ScoreParams& scores() const { return scores_; }
  [[nodiscard]] const Strided& q() const { return aligned_[kQ]; }
  [[nodiscard]] const Strided& k() const { return aligned_[kK]; }
  [[nodiscard]] const Strided& v() const { return aligned_[kV]; }
  [[nodiscard]] const Strided& dout() const { return aligned_[kDout]; }
  [[nodiscard]] Guard guard() const { return guard_; }

 private:
  enum Index { kQ, kK, kV, kDout, kCount };

  [[nodiscard]] Guard guard_on(std::size_t field, int value) const {
    if (too_wide_ == nullptr) return {};
    return {reinterpret_cast<const int*>(too_wide_) + field / sizeof(int), value};
  }

  /// `own` guards the conversion, and `later` the kernels that read it.
  void to_hi_lo(int terms, Guard own, Guard later);
  const Strided& aligned_bias(int which);

  Call& call_;
  const Problem& problem_;
  const Operands& operands_;
  std::array<Shape, kCount> shapes_;
  std::array<Strided, kCount> aligned_;
  std::array<Source, kCount> sources_;
  ScoreParams scores_;
  std::array<Strided, 2> aligned_bias_;
  TooWide* too_wide_ = nullptr;
  Guard guard_;
  int terms_ = 1;
};

void launch_pack_mask(Call& call, const Strided& mask, const MaskBits& bits);

}  // namespace rapt::cuda
