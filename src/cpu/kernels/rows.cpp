// Softmax and the norms, a row at a time. Each makes two or three passes over a row, of which only
// the first reads from memory and only the last writes to it; the others stay in the cache.
#include "cpu/rows.hpp"

#include <cmath>
#include <limits>

#include "cpu/kernels/exponential.hpp"
#include "cpu/kernels/row_view.hpp"

namespace rapt::cpu {
namespace RAPT_ISA {
namespace {

/// What a kernel reads and writes for one row.
template <class T>
struct Row {
  Row(const RowTask& task, i64 row)
      : index(row),
        visible{0, task.problem.rule.causal_rows > 0 ? task.problem.rule.causal_width(row)
                                                     : task.problem.rule.width},
        values(RowView<T>(task.operands.values, row, task.scratch[1]).loaded(visible.end)),
        dy(RowView<T>(task.operands.dy, row, task.scratch[2]).loaded(visible.end)),
        mask(RowView<u8>(task.operands.mask, row, task.scratch[2]).loaded(visible.end)),
        result(task.operands.result, row, task.scratch[3]) {}

  i64 index;
  Columns visible;
  RowView<T> values;
  RowView<T> dy;
  RowView<u8> mask;  ///< Only forward has it, so it shares a scratch row with `dy`.
  RowView<T> result;
};

template <class T>
void softmax_forward(const RowTask& task, const Row<T>& row) {
  const RowView<T> x = row.values;
  const RowView<T> y = row.result;
  const RowView<u8> mask = row.mask;
  const Columns visible = row.visible;
  const float scale = task.problem.rule.scale;
  float* const held = task.scratch[0];

  // Never minus infinity, so that a masked score minus the maximum is never NaN.
  Floats top = splat(std::numeric_limits<float>::lowest());
  visible.each([&](int column, auto count) {
    Floats score = x.get(column, count) * scale;
    if (mask.data() != nullptr) score = mask.get(column, count) != 0 ? score : splat(-kInfinity);
    score = first_lanes(score, count, -kInfinity);
    store(held + column, score);
    top = lanewise_max(score, top);
  });
  const float maximum = reduce(top, [](Floats a, Floats b) { return lanewise_max(a, b); });
  const float sum = visible.sum([&](int column, auto /*count*/) {
    const Floats weight = exp2((load(held + column) - maximum) * kLog2E);
    store(held + column, weight);
    return weight;
  });
  const float factor = sum == 0 ? 0 : 1 / sum;
  visible.each([&](int column, auto count) { y.set(column, count, load(held + column) * factor); });
}

/// Where y is 0, so is dx, even if dy is infinite there.
template <class T>
void softmax_backward(const RowTask& task, const Row<T>& row) {
  const RowView<T> y = row.values;
  const RowView<T> dy = row.dy;
  const RowView<T> dx = row.result;
  const Columns visible = row.visible;
  const float scale = task.problem.rule.scale;

  const auto weighted = [&](int column, auto count, float less) {
    const Floats weight = y.get(column, count);
    return weight != 0 ? weight * (dy.get(column, count) - less) : Floats{};
  };
  const float mean =
      visible.sum([&](int column, auto count) { return weighted(column, count, 0); });
  visible.each([&](int column, auto count) {
    dx.set(column, count, weighted(column, count, mean) * scale);
  });
}

struct Moments {
  float mean = 0;
  float squares = 0;  ///< About the mean.
};

/// Of the vectors that `value(column, count)` returns.
template <bool kCentred, class Value>
[[gnu::always_inline]] inline Moments moments_of(Columns all, Value value) {
  const auto width = static_cast<float>(all.end);
  float mean = 0;
  if constexpr (kCentred) {
    // Summing differences from one element makes the mean of a constant row exact. If that element
    // is an outlier the sum is coarse, which the next pass corrects.
    const float pivot = all.end >= kLanes ? value(0, Full{})[0] : value(0, 1)[0];
    mean = pivot + all.sum([&](int c, auto count) { return value(c, count) - pivot; }) / width;
  }
  Floats residue{};
  const float squares = all.sum([&](int column, auto count) {
    const Floats deviation = first_lanes(value(column, count) - mean, count);
    residue += deviation;
    return deviation * deviation;
  });
  if constexpr (kCentred) mean += sum_of_lanes(residue) / width;
  return {mean, squares};
}

float rsqrt(float value) { return 1 / std::sqrt(value); }

/// Writes a row's statistics, and its result from `normalise(x)`.
template <class T, class Normalise>
[[gnu::always_inline]] inline void write_norm(const RowTask& task, const Row<T>& row,
                                              RowStatistics statistics, Normalise normalise) {
  const RowView<T> x = row.values;
  const RowView<T> y = row.result;
  const Columns all = row.visible;
  const float* const weight = task.weight;
  const float* const bias = task.bias;
  if (task.operands.statistics != nullptr) task.operands.statistics[row.index] = statistics;
  all.each([&](int column, auto count) {
    x.prefetch_next(column, all.end);
    y.set(column, count,
          normalise(x.get(column, count)) * load(weight + column) + load(bias + column));
  });
}

/// For a row whose squares leave the range of float32 unless it is multiplied by `scale`.
template <class T, bool kCentred>
[[gnu::noinline]] void scaled_norm_forward(const RowTask& task, const Row<T>& row, float scale) {
  const auto [mean, squares] = moments_of<kCentred>(
      row.visible, [&](int column, auto count) { return row.values.get(column, count) * scale; });
  const RowStatistics statistics =
      unscaled_statistics(mean, squares / static_cast<float>(row.visible.end), scale,
                          task.problem.rule.eps, [](float value) { return rsqrt(value); });
  write_norm(task, row, statistics, [=](Floats x) { return normalised<kCentred>(x, statistics); });
}

template <class T, bool kCentred>
void norm_forward(const RowTask& task, const Row<T>& row) {
  const RowView<T> x = row.values;
  const auto width = static_cast<float>(row.visible.end);
  const float eps = task.problem.rule.eps;
  const auto [mean, squares] = moments_of<kCentred>(
      row.visible, [&](int column, auto count) { return x.get(column, count); });
  if (const float scale = measuring_scale(squares + mean * mean * width, eps); scale != 1)
      [[unlikely]] {
    return scaled_norm_forward<T, kCentred>(task, row, scale);
  }
  const RowStatistics statistics{mean, rsqrt(squares / width + eps)};
  write_norm(task, row, statistics, [=](Floats value) {
    return (value - statistics.mean) * statistics.inverse_deviation;
  });
}

/// dx = (g - mean(g) - n * mean(g * n)) / deviation, for the normalised x, n, and g = dy * weight.
template <class T, bool kCentred>
void norm_backward(const RowTask& task, const Row<T>& row) {
  const RowView<T> values = row.values;
  const RowView<T> dy = row.dy;
  const RowView<T> dx = row.result;
  const Columns all = row.visible;
  const auto width = static_cast<float>(all.end);
  const RowStatistics statistics = task.operands.statistics[row.index];
  const bool from_output = task.problem.from_output;
  const float* const weight = task.weight;
  float* const weight_sums = task.weight_sums;
  float* const bias_sums = task.bias_sums;
  float* const normalised = task.scratch[0];

  const float on_normalised = all.sum([&](int column, auto count) {
    const Floats value = values.get(column, count);
    const Floats gradient = dy.get(column, count);
    const Floats w = load(weight + column);
    Floats n = rapt::normalised<kCentred>(value, statistics);
    if (from_output) n = abs(w) < kLeastWeight ? Floats{} : (value - load(task.bias + column)) / w;
    store(normalised + column, n);
    if (weight_sums != nullptr) {
      store(weight_sums + column, load(weight_sums + column) + gradient * n);
      store(bias_sums + column, load(bias_sums + column) + gradient);
    }
    return gradient * w * n;
  });
  const auto weighted = [&](int column, auto count) {
    return dy.get(column, count) * load(weight + column);
  };
  const float shift = kCentred ? all.sum(weighted) / width : 0;
  const float slope = on_normalised / width;
  all.each([&](int column, auto count) {
    const Floats rest = weighted(column, count) - shift - load(normalised + column) * slope;
    dx.set(column, count, rest * statistics.inverse_deviation);
  });
}

template <bool kBackward>
void run(const RowTask& task) {
  with_element(task.problem.type, [&]<class T> {
    auto kernel = kBackward ? softmax_backward<T> : softmax_forward<T>;
    if (task.problem.operation == RowOperation::layer_norm) {
      kernel = kBackward ? norm_backward<T, true> : norm_forward<T, true>;
    } else if (task.problem.operation == RowOperation::rms_norm) {
      kernel = kBackward ? norm_backward<T, false> : norm_forward<T, false>;
    }
    const int width = task.problem.rule.width;
    for (i64 index = task.begin; index < task.end; ++index) {
      const Row<T> row(task, index);
      kernel(task, row);
      Columns{row.visible.end, width}.each(
          [&](int column, auto count) { row.result.set(column, count, Floats{}); });
      row.result.flush(width);
    }
  });
}

void load_floats(Elements from, float* to) {
  with_element(from.type, [&]<class T> {
    for_each_vector(from.count, from.stride, [&](int column, i64 stride, int left) {
      store(to + column, load(static_cast<const T*>(from.first) + column * stride, stride, left));
    });
  });
}

void store_floats(const float* from, Elements to) {
  with_element(to.type, [&]<class T> {
    for_each_vector(to.count, to.stride, [&](int column, i64 stride, int left) {
      store(static_cast<T*>(to.first) + column * stride, stride, left,
            load(from + column, 1, left));
    });
  });
}

}  // namespace
}  // namespace RAPT_ISA

template <>
RowKernels row_kernels_for<RAPT_ISA::kIsa>() {
  using namespace RAPT_ISA;
  return {run<false>, run<true>, load_floats, store_floats};
}

}  // namespace rapt::cpu
