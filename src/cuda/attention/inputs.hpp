// Brings the inputs into the form that the kernels read.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "cuda/attention/staging.hpp"
#include "cuda/plan/scores.hpp"

namespace rapt::cuda {

/// The extents of the problem's large tensors, and of their gradients.
struct Shapes {
  explicit Shapes(const Problem& problem)
      : q(problem.shape_on(problem.q, problem.heads, problem.head_dim)),
        k(of_keys(problem, problem.head_dim)),
        v(of_keys(problem, problem.value_dim)),
        out(problem.shape_on(problem.q, problem.heads, problem.value_dim)) {}

  static Shape of_keys(const Problem& problem, int columns) {
    if (!problem.paging) return problem.shape_on(problem.k, problem.kv_heads, columns);
    return {1, problem.paging->pool, problem.kv_heads, problem.paging->page_size, columns};
  }

  Shape q;
  Shape k;
  Shape v;
  Shape out;
};

inline void launch_pack_mask(Call& call, const Strided& mask, const MaskBits& bits) {
  call.launch(PackMaskConfig{}, PackMaskParams{mask, bits, has_aligned_rows(mask)},
              ceil_div(bits.entry_count() * 32, PackMaskConfig::kThreads));
}

/// Copies what has a layout that the kernels cannot read, packs the mask, and converts float32
/// to hi and lo terms.
class Inputs {
 public:
  /// `dout` is absent in forward.
  Inputs(Call& call, const Problem& problem, const Operands& operands, const Strided& dout)
      : call_(call),
        problem_(problem),
        operands_(operands),
        scores_{.rule = operands.scalars,
                .scale_log2 = scales_first(problem) ? kLog2E : problem.score.scale * kLog2E,
                .mask = operands.mask_bits,
                .bias = {operands.bias[0], operands.bias[1]},
                .sinks = operands.sinks,
                .dropout = problem.dropout.value_or(DropoutRule{}),
                .dropout_key = operands.dropout_key} {
    std::ranges::copy(operands.tables, std::begin(scores_.tables));
    if ((problem.program.can_fault || problem.sparse_mask) && !dout.present)
      scores_.status = call.status();
    std::ranges::copy(operands.captured, std::begin(scores_.captured));
    const Shapes shapes(problem);
    shapes_ = {shapes.q, shapes.k, shapes.v, shapes.out};
    aligned_ = {operands.q, operands.k, operands.v, dout};
    for (int i = 0; i < kCount; ++i) {
      if (!aligned_.at(i).present) continue;
      Staged staged(call, aligned_.at(i), shapes_.at(i));
      // float32 may go on to `to_hi_lo`, which reads every row.
      if (problem.paging && (i == kK || i == kV) && problem.type != Scalar::float32) {
        staged.copy_used_rows(problem, operands);
      } else {
        staged.copy(/*inbound=*/true);
      }
      aligned_.at(i) = staged.view;
    }
    if (problem.mask && !problem.mask_is_packed) {
      scores_.mask.shape = *problem.mask;
      scores_.mask.data = call.take<std::byte>(scores_.mask.bytes());
      launch_pack_mask(call, operands.mask, scores_.mask);
    }
    if (!problem.mask || scores_.mask.data == nullptr) return;
    if (problem.sparse_mask) {
      scores_.sparse_mask = {std::exchange(scores_.mask, {})};
      scores_.mask_faults = scores_.sparse_mask.faults();
    } else {
      scores_.block_mask = scores_.mask.block_mask();
    }
  }

  /// Calls `launch(scheme)` for each of one or two schemes, which share their workspace.
  template <class Schemes, class Launch>
  void for_each_scheme(const Schemes& schemes, Launch launch) {
    if (schemes.size() > 1) {
      too_wide_ = call_.take<TooWide>(1);
      call_.clear(too_wide_, sizeof(TooWide));
    }
    const Workspace::Mark mark = call_.mark();
    to_hi_lo(schemes.front().terms, {}, guard_on(&TooWide::any, 0));
    launch(schemes.front());
    if (schemes.size() == 1) return;
    call_.give_back(mark);
    const Guard wide = guard_on(&TooWide::any, 1);
    to_hi_lo(schemes.back().terms, wide, wide);
    launch(schemes.back());
  }

  /// The same inputs, for kernels of the wide-range scheme that run only if it has this cause.
  [[nodiscard]] Inputs only_for(TooWide::Cause cause) const {
    Inputs same = *this;
    same.guard_ = guard_on(&TooWide::cause, cause);
    return same;
  }

  /// The same inputs with fp8 queries in bfloat16, and the keys and values too if `with_keys`.
  [[nodiscard]] Inputs widened(bool with_keys) const {
    Inputs wide = *this;
    for (int i = kQ; i <= (with_keys ? kV : kQ); ++i) {
      Shape shape = shapes_.at(i);
      shape.columns = padded_columns(shape.columns);
      const WidenFp8Params params{aligned_.at(i), shape, call_.take<u16>(shape.elements())};
      call_.launch(WidenFp8Config{shape.columns / WidenFp8Config::kColumns}, params,
                   ceil_div(shape.elements(), WidenFp8Config::kColumns * WidenFp8Config::kThreads));
      wide.sources_.at(i).layout = wide.aligned_.at(i) =
          contiguous(params.wide, shape, Scalar::bfloat16);
    }
    return wide;
  }

  /// The same inputs but for these, for kernels that run only if `guard` passes.
  [[nodiscard]] Inputs replaced(const Strided (&qkv)[3], Guard guard) const {
    Inputs other = *this;
    for (int i = kQ; i <= kV; ++i) other.sources_.at(i).layout = other.aligned_.at(i) = qkv[i];
    other.guard_ = guard;
    return other;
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
    }
    for (int which = 0; which < 2; ++which) {
      if (config.scores.bias[which].access != BiasAccess::tiled) continue;
      params.bias = {.layout = aligned_bias(which)};
      if constexpr (requires { config.q_tile(); }) {
        const int columns = problem_.bias.at(which).value_or(BiasSpec{}).shape.columns;
        map_source(call_, params.bias, columns, config.bias_tile());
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

  [[nodiscard]] Guard guard_on(int TooWide::*field, int value) const {
    return too_wide_ == nullptr ? Guard{} : Guard{&(too_wide_->*field), value};
  }

  /// `own` guards the conversion, and `later` the kernels that read it.
  void to_hi_lo(int terms, Guard own, Guard later) {
    constexpr i64 kMostBlocks = 4096;  // Enough for any GPU, and few to start if the guard fails.
    guard_ = later;
    terms_ = terms;
    for (int i = 0; i < kCount; ++i) {
      Source& source = sources_.at(i);
      source.layout = aligned_.at(i);
      if (terms == 1 || !source.layout.present) continue;

      Shape shape = shapes_.at(i);
      const HiLoConfig config{padded_columns(shape.columns), terms};
      const i64 rows = shape.matrices() * shape.rows;
      const HiLoParams params{.guard = own,
                              .tensor = source.layout,
                              .shape = shape,
                              .used_columns = shape.columns,
                              .terms = call_.take<u16>(rows * terms * config.columns),
                              .row_scales = call_.take<float>(rows),
                              .too_wide = terms == 2 ? too_wide_ : nullptr,
                              .cause = i == kDout ? TooWide::kOnlyDout : TooWide::kInputs,
                              .pair = static_cast<u8>(i / 2),
                              .is_second = i == kK || i == kDout};
      call_.launch(config, params, std::min(ceil_div(rows, config.block_rows()), kMostBlocks));
      shape.columns = terms * config.columns;
      source.layout = contiguous(params.terms, shape, Scalar::float16);
      shape.columns = 1;
      source.row_scales = contiguous(params.row_scales, shape, Scalar::float32);
    }
  }

  const Strided& aligned_bias(int which) {
    Shape shape = problem_.bias.at(which).value_or(BiasSpec{}).shape;
    Strided& aligned = aligned_bias_.at(which);
    if (!aligned.present) {
      // A bias that was expanded over the batch or the heads is copied, if at all, only once.
      const Strided& bias = scores_.bias[which];
      if (bias.outer == 0) shape.outer = 1;
      if (bias.inner == 0) shape.inner = 1;
      if (bias.head == 0) shape.heads = 1;
      aligned = staged_input(call_, bias, shape);
    }
    return aligned;
  }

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

}  // namespace rapt::cuda
