// Reading, writing and summing a row of softmax or of a norm, a vector at a time.
#pragma once

#include "cpu/kernels/elements.hpp"
#include "rules/rows.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Stands in for a count of lanes where a vector is full, so that the main loop of a sweep holds
/// no test and no call.
struct Whole {};

inline Floats first_lanes(Floats value, Whole /*count*/, float /*rest*/ = 0) { return value; }
inline Floats first_lanes(Floats value, int count, float rest = 0) {
  return lane_numbers() < count ? value : splat(rest);
}

/// A vector's worth of raw elements, of which the first `count` are read and the others are 0.
template <class T>
struct Tail {
  T element[kLanes] = {};

  Tail() = default;
  Tail(const T* from, int count) {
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
    return load(Tail<T>(data_ + column, count).element);
  }
  void set(int column, Whole /*count*/, Floats value) const { store(data_ + column, value); }
  void set(int column, int count, Floats value) const {
    Tail<T> tail;
    store(tail.element, value);
    tail.write_to(data_ + column, count);
  }

 private:
  static void copy(T* to, i64 to_stride, const T* from, i64 from_stride, int count) {
    for (int i = 0; i < count; ++i) write(to + i * to_stride, read<T>(from + i * from_stride));
  }

  T* home_;
  i64 stride_;
  T* data_;
};

inline Ints mask_at(const Line<u8>& mask, int column, Whole /*count*/) {
  return widen(read<Bytes>(mask.data() + column));
}

inline Ints mask_at(const Line<u8>& mask, int column, int count) {
  return widen(read<Bytes>(Tail<u8>(mask.data() + column, count).element));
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
      Sweep{first, min(first + kBlock, end)}.each([&](int column, auto count) {
        const Floats added = next + first_lanes(term(column, count), count);
        next = waiting;
        waiting = added;
      });
      total += next + waiting;
    }
    return sum_of_lanes(total);
  }
};

}  // namespace rapt::cpu::RAPT_ISA
