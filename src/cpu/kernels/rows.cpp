// Softmax and the norms, a row at a time. Each makes two or three sweeps over a row, of which only
// the first reads from memory and only the last writes to it; the others stay in the cache.
#include "cpu/rows.hpp"

#include <cmath>
#include <limits>

#include "cpu/kernels/elements.hpp"
#include "cpu/kernels/exponential.hpp"

namespace rapt::cpu::RAPT_ISA {
namespace {

/// Stands in for a count of lanes where a vector is full, so that the main loop of a sweep holds
/// no test and no call.
struct Whole {};

Floats first_lanes(Floats value, Whole /*count*/, float /*rest*/ = 0) { return value; }
Floats first_lanes(Floats value, int count, float rest = 0) {
  return lane_numbers() < count ? value : splat(rest);
}

/// A vector's worth of raw elements, of which the first `count` are read and the others are 0.
template <class T>
struct Partial {
  T element[kLanes] = {};

  Partial() = default;
  Partial(const T* from, int count) {
#if RAPT_X86_BITS == 512
    const __m512i loaded = _mm512_maskz_loadu_epi8(byte_mask(count), from);
    std::memcpy(element, &loaded, sizeof element);
#else
    std::memcpy(element, from, count * sizeof(T));
#endif
  }

  void write_to(T* to, int count) const {
#if RAPT_X86_BITS == 512
    __m512i stored{};
    std::memcpy(&stored, element, sizeof element);
    _mm512_mask_storeu_epi8(to, byte_mask(count), stored);
#else
    std::memcpy(to, element, count * sizeof(T));
#endif
  }

  static u64 byte_mask(int count) { return (u64{1} << (count * sizeof(T))) - 1; }
};

/// One row of a tensor, with its elements side by side. A strided row goes through `spare`, so that
/// every layout meets the same arithmetic and gives the same bits.
template <class T>
class Line {
 public:
  Line(const RowTensor& tensor, i64 row, float* spare)
      : home_(static_cast<T*>(tensor.data) + tensor.rows(row)),
        stride_(tensor.column),
        data_(stride_ == 1 || tensor.data == nullptr ? home_ : reinterpret_cast<T*>(spare)) {}

  [[nodiscard]] Line fetched(int width) const {
    if (data_ != home_) copy(data_, 1, home_, stride_, width);
    return *this;
  }
  void flush(int width) const {
    if (data_ != home_) copy(home_, stride_, data_, 1, width);
  }

  /// For a sweep that leaves memory idle: asks for the same column of the row that likely follows.
  void prefetch_next(int column, int width) const { __builtin_prefetch(home_ + width + column); }

  [[nodiscard]] const T* data() const { return data_; }
  [[nodiscard]] Floats get(int column, Whole /*count*/) const { return load(data_ + column); }
  [[nodiscard]] Floats get(int column, int count) const {
    return load(Partial<T>(data_ + column, count).element);
  }
  void set(int column, Whole /*count*/, Floats value) const { store(data_ + column, value); }
  void set(int column, int count, Floats value) const {
    Partial<T> partial;
    store(partial.element, value);
    partial.write_to(data_ + column, count);
  }

 private:
  static void copy(T* to, i64 to_stride, const T* from, i64 from_stride, int count) {
    for (int i = 0; i < count; ++i) write(to + i * to_stride, read<T>(from + i * from_stride));
  }

  T* home_;
  i64 stride_;
  T* data_;
};

Ints widen_bytes(const u8* from) {
#if RAPT_X86_BITS == 512
  return std::bit_cast<Ints>(_mm512_maskz_cvtepu8_epi32(0xffff, read<__m128i>(from)));
#elif RAPT_X86_BITS == 256
  return std::bit_cast<Ints>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<i64>(from))));
#else
  using Bytes = u8 __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(read<Bytes>(from), Ints);
#endif
}

Ints mask_at(const Line<u8>& mask, int column, Whole /*count*/) {
  return widen_bytes(mask.data() + column);
}

Ints mask_at(const Line<u8>& mask, int column, int count) {
  return widen_bytes(Partial<u8>(mask.data() + column, count).element);
}

/// A range of columns, to be visited a vector at a time.
struct Sweep {
  int begin = 0;
  int end = 0;

  /// Calls `body(column, count)`.
  template <class Body>
  [[gnu::always_inline]] void each(Body body) const {
    int column = begin;
    for (; column + kLanes <= end; column += kLanes) body(column, Whole{});
    if (column < end) body(column, end - column);
  }

  /// Adds up the vectors that `term(column, count)` returns, in two levels, so that rounding errors
  /// do not pile up along a long row.
  template <class Term>
  [[nodiscard, gnu::always_inline]] float sum(Term term) const {
    constexpr int kBlock = 64 * kLanes;
    Floats total{};
    for (int first = begin; first < end; first += kBlock) {
      // Two sums take turns, so that an addition need not wait for the one before it.
      Floats next{};
      Floats waiting{};
      Sweep{first, lesser(first + kBlock, end)}.each([&](int column, auto count) {
        const Floats added = next + first_lanes(term(column, count), count);
        next = waiting;
        waiting = added;
      });
      total += next + waiting;
    }
    return sum_of_lanes(total);
  }
};

/// What a kernel reads and writes for one row.
template <class T>
struct Row {
  Row(const RowTask& task, i64 row)
      : index(row),
        visible{0, task.problem.rule.causal_rows > 0 ? task.problem.rule.causal_width(row)
                                                     : task.problem.rule.width},
        values(Line<T>(task.operands.values, row, task.scratch[1]).fetched(visible.end)),
        dy(Line<T>(task.operands.dy, row, task.scratch[2]).fetched(visible.end)),
        mask(Line<u8>(task.operands.mask, row, task.scratch[2]).fetched(visible.end)),
        result(task.operands.result, row, task.scratch[3]) {}

  i64 index;
  Sweep visible;
  Line<T> values;
  Line<T> dy;
  Line<u8> mask;  ///< Only a forward pass has it, so it shares a spare line with `dy`.
  Line<T> result;
};

template <class T>
void softmax_forward(const RowTask& task, const Row<T>& row) {
  const Line<T> x = row.values;
  const Line<T> y = row.result;
  const Line<u8> mask = row.mask;
  const Sweep visible = row.visible;
  const float scale = task.problem.rule.scale;
  float* const held = task.scratch[0];

  // Never minus infinity, so that a hidden score minus the maximum is never NaN.
  Floats top = splat(std::numeric_limits<float>::lowest());
  visible.each([&](int column, auto count) {
    Floats score = x.get(column, count) * scale;
    if (mask.data() != nullptr)
      score = mask_at(mask, column, count) != 0 ? score : splat(-kInfinity);
    score = first_lanes(score, count, -kInfinity);
    store(held + column, score);
    top = max(score, top);
  });
  const float maximum = reduce(top, [](Floats a, Floats b) { return max(a, b); });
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
  const Line<T> y = row.values;
  const Line<T> dy = row.dy;
  const Line<T> dx = row.result;
  const Sweep visible = row.visible;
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

template <class T, bool kCentred>
void norm_forward(const RowTask& task, const Row<T>& row) {
  const Line<T> x = row.values;
  const Line<T> y = row.result;
  const Sweep all = row.visible;
  const auto width = static_cast<float>(all.end);
  const float* const weight = task.weight;
  const float* const bias = task.bias;

  float mean = 0;
  if constexpr (kCentred) {
    // Summing differences from one element makes the mean of a constant row exact. If that element
    // is an outlier the sum is coarse, which the next sweep corrects.
    const float pivot = all.end >= kLanes ? x.get(0, Whole{})[0] : x.get(0, 1)[0];
    mean = pivot + all.sum([&](int c, auto count) { return x.get(c, count) - pivot; }) / width;
  }
  Floats residue{};
  const float squares = all.sum([&](int column, auto count) {
    const Floats deviation = first_lanes(x.get(column, count) - mean, count);
    residue += deviation;
    return deviation * deviation;
  });
  if constexpr (kCentred) mean += sum_of_lanes(residue) / width;
  const float inverse_deviation = 1 / std::sqrt(squares / width + task.problem.rule.eps);

  if (task.operands.statistics != nullptr)
    task.operands.statistics[row.index] = {mean, inverse_deviation};
  all.each([&](int column, auto count) {
    x.prefetch_next(column, all.end);
    const Floats normalised = (x.get(column, count) - mean) * inverse_deviation;
    y.set(column, count, normalised * load(weight + column) + load(bias + column));
  });
}

/// With n the normalised input and g = dy * weight, dx = (g - mean(g) - n * mean(g * n)) /
/// deviation.
template <class T, bool kCentred>
void norm_backward(const RowTask& task, const Row<T>& row) {
  const Line<T> values = row.values;
  const Line<T> dy = row.dy;
  const Line<T> dx = row.result;
  const Sweep all = row.visible;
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
    Floats n = (value - statistics.mean) * statistics.inverse_deviation;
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
      Sweep{row.visible.end, width}.each(
          [&](int column, auto count) { row.result.set(column, count, Floats{}); });
      row.result.flush(width);
    }
  });
}

}  // namespace
}  // namespace rapt::cpu::RAPT_ISA

namespace rapt::cpu {

template <>
void rows_forward<RAPT_ISA::kIsa>(const RowTask& task) {
  RAPT_ISA::run<false>(task);
}

template <>
void rows_backward<RAPT_ISA::kIsa>(const RowTask& task) {
  RAPT_ISA::run<true>(task);
}

}  // namespace rapt::cpu
