// Reading, writing and summing a row of softmax or of a norm, a vector at a time.
#pragma once

#include "cpu/kernels/elements.hpp"
#include "rules/rows.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Replaces the count of lanes for a full vector, so that the main loop holds no test and no call.
struct Full {};

inline Floats first_lanes(Floats value, Full /*count*/, float /*rest*/ = 0) { return value; }
inline Floats first_lanes(Floats value, int count, float rest = 0) {
  return lane_numbers() < count ? value : splat(rest);
}

/// A vector's worth of raw elements, of which the first `count` are read and the others are 0.
template <class T>
struct PartialVector {
  T element[kLanes] = {};

  PartialVector() = default;
  PartialVector(const T* from, int count) {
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

/// The elements of a boolean mask.
inline Ints load(const u8* from) { return widen(read<Bytes>(from)); }

/// One row of a tensor, made contiguous. A strided row is copied through `spare`, so that every
/// layout meets the same arithmetic and gives the same bits.
template <class T>
class RowView {
 public:
  RowView(const RowTensor& tensor, i64 row, float* spare)
      : origin_(static_cast<T*>(tensor.data) + tensor.rows(row)),
        stride_(tensor.column),
        data_(stride_ == 1 || tensor.data == nullptr ? origin_ : reinterpret_cast<T*>(spare)) {}

  [[nodiscard]] RowView loaded(int width) const {
    if (data_ != origin_) copy(data_, 1, origin_, stride_, width);
    return *this;
  }
  void flush(int width) const {
    if (data_ != origin_) copy(origin_, stride_, data_, 1, width);
  }

  /// For a pass that leaves memory idle: prefetches the same column of the row that likely follows.
  void prefetch_next(int column, int width) const { __builtin_prefetch(origin_ + width + column); }

  [[nodiscard]] const T* data() const { return data_; }
  [[nodiscard]] auto get(int column, Full /*count*/) const { return load(data_ + column); }
  [[nodiscard]] auto get(int column, int count) const {
    return load(PartialVector<T>(data_ + column, count).element);
  }
  void set(int column, Full /*count*/, Floats value) const { store(data_ + column, value); }
  void set(int column, int count, Floats value) const {
    PartialVector<T> partial;
    store(partial.element, value);
    partial.write_to(data_ + column, count);
  }

 private:
  static void copy(T* to, i64 to_stride, const T* from, i64 from_stride, int count) {
    for (int i = 0; i < count; ++i) write(to + i * to_stride, read<T>(from + i * from_stride));
  }

  T* origin_;
  i64 stride_;
  T* data_;
};

/// A range of columns, to be visited a vector at a time.
struct Columns {
  int begin = 0;
  int end = 0;

  /// Calls `body(column, count)`.
  template <class Body>
  [[gnu::always_inline]] void each(Body body) const {
    int column = begin;
    for (; column + kLanes <= end; column += kLanes) body(column, Full{});
    if (column < end) body(column, end - column);
  }

  /// Adds up the vectors that `term(column, count)` returns, in two levels, so that rounding errors
  /// do not pile up along a long row.
  template <class Term>
  [[nodiscard, gnu::always_inline]] float sum(Term term) const {
    constexpr int kBlock = 64 * kLanes;
    Floats total{};
    for (int first = begin; first < end; first += kBlock) {
      // Two accumulators alternate, so that an addition need not wait for the one before it.
      Floats next{};
      Floats waiting{};
      Columns{first, min(first + kBlock, end)}.each([&](int column, auto count) {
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
