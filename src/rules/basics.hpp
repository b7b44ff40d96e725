// The few types and helpers that host and device code share. NVRTC has no standard library, so
// nothing under rules/ includes one.
#pragma once

namespace rapt {

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;
using u16 = unsigned short;
using u8 = unsigned char;

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;
inline constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000U);
inline constexpr float kNan = __builtin_bit_cast(float, 0x7fc00000U);

constexpr bool is_finite(float x) { return -kInfinity < x && x < kInfinity; }

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

template <class T, class U>
constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

inline int count_bits(u32 word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}

/// Divides `index` by `extent` in place, and returns the remainder.
constexpr int divmod(u32& index, u32 extent) {
  const u32 quotient = index / extent;
  const u32 remainder = index - quotient * extent;
  index = quotient;
  return static_cast<int>(remainder);
}

/// The half-open interval [begin, end).
struct Range {
  int begin = 0;
  int end = 0;

  [[nodiscard]] constexpr int size() const { return max(end - begin, 0); }
  [[nodiscard]] constexpr bool empty() const { return end <= begin; }
  [[nodiscard]] constexpr bool contains(int index) const { return begin <= index && index < end; }
  [[nodiscard]] constexpr bool covers(Range other) const {
    return begin <= other.begin && other.end <= end;
  }
  [[nodiscard]] constexpr Range intersect(Range other) const {
    return {max(begin, other.begin), min(end, other.end)};
  }
  /// The tiles of `side` indices that this range, which is not negative, touches.
  [[nodiscard]] constexpr Range tiles(int side) const {
    if (empty()) return {};
    return {static_cast<int>(static_cast<u32>(begin) / side),
            static_cast<int>(ceil_div<u32>(end, side))};
  }
};

}  // namespace rapt
