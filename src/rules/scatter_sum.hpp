// The gradient of a table, while threads add to its elements in any order.
//
// An element is normally a double. Where the bits must be repeatable it is a fixed-point number
// that spans float32's whole range (a Kulisch accumulator): integer sums are exact, so their order
// does not matter. Each 32-bit digit has a 64-bit word, which takes 2^31 terms without a carry.
#pragma once

#include "rules/basics.hpp"

namespace rapt {

struct ScatterSum {
  static constexpr int kDigits = 9;  ///< One more word counts the terms that are not finite.

  void* data = nullptr;  ///< Starts as zeros.
  bool exact = false;
  int copies = 1;  ///< A power of 2. An element is the sum of all its copies.
  i64 pitch = 0;   ///< The words from one copy to the next.

  /// One of the copies, for any `number`.
  [[nodiscard]] constexpr ScatterSum copy(u32 number) const {
    return {static_cast<u64*>(data) + (number & (copies - 1)) * pitch, exact};
  }

  /// The 8-byte words of an element.
  static constexpr int words(bool exact) { return exact ? kDigits + 1 : 1; }

  /// `atomic_add(pointer, value)` takes a double or a u64.
  template <class AtomicAdd>
  constexpr void add(i64 element, float value, AtomicAdd atomic_add) const {
    if (value == 0) return;
    if (!exact) return atomic_add(static_cast<double*>(data) + element, double{value});
    u64* const digits = static_cast<u64*>(data) + element * words(true);
    const auto bits = __builtin_bit_cast(u32, value);
    const u32 exponent = bits >> 23 & 0xff;
    if (exponent == 0xff) return atomic_add(digits + kDigits, u64{1});
    const u32 shift = max(exponent, 1U) - 1;
    const u64 magnitude = u64{(bits & 0x7fffff) | (exponent > 0 ? 0x800000 : 0)} << shift % 32;
    const u64 sign = value < 0 ? ~u64{0} : 1;
    atomic_add(digits + shift / 32, (magnitude & 0xffffffff) * sign);
    if (magnitude >> 32 != 0) atomic_add(digits + shift / 32 + 1, (magnitude >> 32) * sign);
  }

  [[nodiscard]] constexpr float total(i64 element) const {
    if (!exact) return static_cast<float>(sum_of_copies<double>(element));
    const i64 first = element * words(true);
    double sum = 0;
    for (int i = kDigits - 1; i >= 0; --i)
      sum = sum * 0x1p32 + static_cast<double>(sum_of_copies<i64>(first + i));
    return sum_of_copies<i64>(first + kDigits) != 0 ? kNan : static_cast<float>(sum * 0x1p-149);
  }

 private:
  template <class T>
  [[nodiscard]] constexpr T sum_of_copies(i64 word) const {
    T sum = 0;
    for (int i = 0; i < copies; ++i) sum += static_cast<const T*>(data)[i * pitch + word];
    return sum;
  }
};

/// Joins consecutive terms for one element before it adds them to a `ScatterSum`.
template <class AtomicAdd>
struct ScatterRun {
  const ScatterSum& sums;
  int element = 0;
  float sum = 0;

  constexpr void add(int next, float term) {
    if (next != element) finish();
    element = next;
    sum += term;
  }
  constexpr void finish() {
    sums.add(element, sum, AtomicAdd{});
    sum = 0;
  }
};

}  // namespace rapt
