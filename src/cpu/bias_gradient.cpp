// Backward with the gradient of a bias, which may be broadcast over heads and sequences.
//
// The key heads that add to the same elements form one reduction. If there are too few for the
// threads, each is split over several copies of the float32 sums, which are added up at the end.
#include <algorithm>
#include <array>
#include <functional>

#include "cpu/convert.hpp"
#include "cpu/reductions.hpp"
#include "cpu/scratch.hpp"

namespace rapt::cpu {
namespace {

class BiasReductions {
 public:
  BiasReductions(const Batch& batch, const BackwardCall& call)
      : batch_(batch), call_(call), problem_(call.problem) {
    extents_ = {problem_.outer, problem_.inner, problem_.kv_heads};
    for (int which = 0; which < 2; ++which) {
      if (!call.gradients.dbias[which].present) continue;
      const Shape& shape = shapes_[which] = problem_.bias[which].value_or(BiasSpec{}).shape;
      starts_[which] = floats_;
      floats_ += shape.elements();
      summed_[which] = !has_no_effect(shape, problem_, call.operands, call.gradients);
      if (!summed_[which]) continue;
      shared_ = {shared_[0] || shape.outer == 1, shared_[1] || shape.inner == 1,
                 shared_[2] || shape.heads == 1};
      by_key_ &= shape.columns > 1;
    }
    for (int axis = 0; axis < 3; ++axis) (shared_[axis] ? members_ : reductions_) *= extents_[axis];
    copies_ = copy_count();
    sums_ = Scratch(copies_, floats_);
  }

  void run() const {
    const int threads = batch_.threads();
    constexpr i64 kStretch = 1 << 16;
    const i64 stretches = ceil_div(floats_, kStretch);
    parallel_for(copies_ * stretches, threads, [&](i64 index, int /*thread*/) {
      const i64 first = index % stretches * kStretch;
      std::fill_n(sums_[index / stretches] + first, min(kStretch, floats_ - first), 0.0F);
    });
    std::vector<BiasSums> dbias;
    dbias.reserve(copies_);
    for (i64 copy = 0; copy < copies_; ++copy) dbias.push_back({{view(0, copy), view(1, copy)}});
    std::vector<KeyHead> heads;
    std::vector<Reduction> reductions;
    for (i64 index = 0; index < reductions_ * copies_; ++index) {
      const i64 copy = index % copies_;
      const i64 first = std::ssize(heads);
      for (i64 member = copy; member < members_; member += copies_) {
        heads.push_back(head_of(index / copies_, member));
      }
      if (std::ssize(heads) > first) {
        reductions.push_back({first, std::ssize(heads) - first, &dbias[copy]});
      }
    }
    run_reductions(call_, threads, heads, std::move(reductions), /*may_split=*/by_key_);
    for (int which = 0; which < 2; ++which) {
      if (call_.gradients.dbias[which].present) write_out(which);
    }
  }

 private:
  /// The copies take no more memory than float32 copies of q and k would, or a few megabytes.
  [[nodiscard]] i64 copy_count() const {
    constexpr i64 kFixedThreads = 32;
    constexpr i64 kSmall = 1 << 20;
    const i64 wanted = problem_.deterministic ? kFixedThreads : batch_.threads();
    const i64 budget =
        problem_.shape_on(problem_.q, problem_.heads, problem_.head_dim).elements() +
        problem_.shape_on(problem_.k, problem_.kv_heads, problem_.head_dim).elements() + kSmall;
    return max<i64>(std::min({ceil_div(wanted, max<i64>(reductions_, 1)),
                              budget / max<i64>(floats_, 1), members_}),
                    1);
  }

  [[nodiscard]] KeyHead head_of(i64 reduction, i64 member) const {
    std::array<int, 3> place{};
    for (int axis = 2; axis >= 0; --axis) {
      i64& index = shared_[axis] ? member : reduction;
      place[axis] = static_cast<int>(index % extents_[axis]);
      index /= extents_[axis];
    }
    return {&batch_[i64{place[0]} * problem_.inner + place[1]], place[2]};
  }

  [[nodiscard]] Strided view(int which, i64 copy) const {
    if (!summed_[which]) return {};
    return contiguous(sums_[copy] + starts_[which], shapes_[which], Scalar::float32);
  }

  void write_out(int which) const {
    const Shape& shape = shapes_[which];
    const Strided& dbias = call_.gradients.dbias[which];
    const int bands = ceil_div(shape.rows, kTile);
    parallel_for(shape.matrices() * bands, batch_.threads(), [&](i64 index, int /*thread*/) {
      const i64 matrix = index / bands;
      const auto [batch, head] = place_of(shape, matrix);
      const int top = static_cast<int>(index % bands) * kTile;
      for (int row = top; row < min(top + kTile, shape.rows); ++row) {
        const i64 first = starts_[which] + (matrix * shape.rows + row) * shape.columns;
        float* total = sums_[0] + first;
        for (i64 copy = 1; copy < copies_; ++copy) {
          std::transform(total, total + shape.columns, sums_[copy] + first, total, std::plus{});
        }
        store_floats(total, Elements::of(dbias, dbias.offset(batch, head, row), shape.columns));
      }
    });
  }

  const Batch& batch_;
  const BackwardCall& call_;
  const Problem& problem_;
  std::array<int, 3> extents_{};  ///< Outer batch axis, inner batch axis, key heads.
  std::array<bool, 3> shared_{};
  std::array<Shape, 2> shapes_{};
  std::array<i64, 2> starts_{};
  std::array<bool, 2> summed_{};  ///< Otherwise a gradient is known to be 0, and stays cleared.
  bool by_key_ = true;            ///< Key tiles have separate sums, so a hand-off can guard them.
  i64 floats_ = 0;
  i64 reductions_ = 1;
  i64 members_ = 1;
  i64 copies_ = 1;
  Scratch sums_{0, 0};
};

}  // namespace

void run_with_bias_gradient(const Batch& batch, const BackwardCall& call) {
  BiasReductions(batch, call).run();
}

}  // namespace rapt::cpu
