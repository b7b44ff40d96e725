// Interval arithmetic on the nodes of a score program: bounds on a node, from those on its
// operands.
#pragma once

#include "rules/score.hpp"
#include "rules/strided.hpp"

namespace rapt {

/// The closed interval [low, high] of any `ScoreType`. Either both bounds are finite, or nothing is
/// known, and the value may even be NaN.
struct alignas(16) Interval {
  double low;
  double high;

  static constexpr Interval unknown() { return {-double{kInfinity}, double{kInfinity}}; }
  /// What `join` leaves as it is.
  static constexpr Interval nothing() { return {double{kInfinity}, -double{kInfinity}}; }

  /// From the exact bounds of a result. Floats round as the operation does, and integers that wrap
  /// around, or that a double would round, are unknown.
  static constexpr Interval of(ScoreType type, double low, double high) {
    const double limit = type == ScoreType::float32 ? 0x1p127
                         : type == ScoreType::int32 ? 0x1p31 - 1
                                                    : 0x1p52;
    if (!(-limit <= low && high <= limit)) return unknown();
    if (type != ScoreType::float32) return {low, high};
    return {static_cast<float>(low), static_cast<float>(high)};
  }
  static constexpr Interval of(ScoreType type, double value) { return of(type, value, value); }

  [[nodiscard]] constexpr bool is_known() const { return high < double{kInfinity}; }
  [[nodiscard]] constexpr bool is_point() const { return low == high; }
  [[nodiscard]] constexpr bool excludes_zero() const { return low > 0 || high < 0; }
  [[nodiscard]] constexpr Interval join(Interval other) const {
    return {min(low, other.low), max(high, other.high)};
  }
};

namespace interval {

constexpr Interval truth(bool always, bool never) {
  return {always ? 1.0 : 0.0, never ? 0.0 : 1.0};
}

constexpr double truncate(double x) { return static_cast<double>(static_cast<i64>(x)); }

/// For a function that is monotonic in each operand.
constexpr Interval by_corners(ScoreType type, Interval a, Interval b, auto function) {
  const double w = function(a.low, b.low);
  const double x = function(a.low, b.high);
  const double y = function(a.high, b.low);
  const double z = function(a.high, b.high);
  return Interval::of(type, min(min(w, x), min(y, z)), max(max(w, x), max(y, z)));
}

constexpr Interval magnitude(Interval a) {
  return {max(max(a.low, -a.high), 0.0), max(-a.low, a.high)};
}

constexpr Interval product(ScoreType type, Interval a, Interval b, bool is_square) {
  if (is_square) a = b = magnitude(a);
  return by_corners(type, a, b, [](double x, double y) { return x * y; });
}

constexpr Interval quotient(ScoreType type, Interval a, Interval b) {
  if (!b.excludes_zero()) return Interval::unknown();
  return by_corners(type, a, b, [=](double x, double y) {
    return type == ScoreType::float32 ? x / y : truncate(x / y);
  });
}

/// Of an integer division towards 0.
constexpr Interval remainder(ScoreType type, Interval a, Interval b) {
  const Interval whole = quotient(type, a, b);
  if (b.is_point() && whole.is_point())
    return {a.low - whole.low * b.low, a.high - whole.low * b.low};
  const double most = max(magnitude(b).high - 1, 0.0);
  return {clamp(a.low, -most, 0.0), clamp(a.high, 0.0, most)};
}

constexpr Interval index(Interval a, Interval size) {
  if (!size.is_point()) return Interval::unknown();
  if (a.low < -size.low || a.high >= size.low) return {-1, size.low - 1};
  if (a.high < 0) return {a.low + size.low, a.high + size.low};
  return a.low >= 0 ? a : Interval{0, size.low - 1};
}

/// `op` is `bit_and`, `bit_or` or `bit_xor`. The result is exact for truth values.
constexpr Interval logic(ScoreOp op, ScoreType type, Interval a, Interval b) {
  const bool are_truths = a.low >= 0 && b.low >= 0 && a.high <= 1 && b.high <= 1;
  if (op == ScoreOp::bit_and) {
    if (a.low < 0 && b.low < 0) return Interval::unknown();
    const double high = a.low < 0 ? b.high : b.low < 0 ? a.high : min(a.high, b.high);
    return {are_truths ? min(a.low, b.low) : 0, high};
  }
  if (a.low < 0 || b.low < 0) return Interval::unknown();
  if (op == ScoreOp::bit_or)
    return Interval::of(type, max(a.low, b.low),
                        are_truths ? max(a.high, b.high) : a.high + b.high);
  if (!are_truths) return Interval::of(type, 0, a.high + b.high);
  const bool are_points = a.is_point() && b.is_point();
  return truth(are_points && a.low != b.low, are_points && a.low == b.low);
}

/// For a function of a float that never falls, and is correctly rounded.
template <ScoreOp kOp>
constexpr Interval rising(Interval a) {
  return Interval::of(ScoreType::float32, operate<kOp>(static_cast<float>(a.low), 0.0F, 0.0F),
                      operate<kOp>(static_cast<float>(a.high), 0.0F, 0.0F));
}

}  // namespace interval

/// Bounds on a node that has operands, given those on all earlier nodes.
template <ScoreOp kOp>
constexpr Interval bounds_of(ScoreNode node, const Interval* earlier) {
  using enum ScoreOp;
  if constexpr (kOp == load)
    return Scalar{node.c} == Scalar::boolean ? Interval{0, 1} : Interval::unknown();
  const ScoreType type = node.type;
  const bool is_float = type == ScoreType::float32;
  const Interval a = earlier[node.a];
  const Interval b = earlier[node.b];
  const Interval c = earlier[node.c];
  if constexpr (kOp == less) return interval::truth(a.high < b.low, a.low >= b.high);
  if constexpr (kOp == equal)
    return interval::truth(a.is_point() && b.is_point() && a.low == b.low,
                           a.high < b.low || b.high < a.low);
  if constexpr (kOp == select) return a.excludes_zero() ? b : a.is_point() ? c : b.join(c);
  if constexpr (kOp == bit_and || kOp == bit_or || kOp == bit_xor)
    return interval::logic(kOp, type, a, b);

  if (!a.is_known() || !b.is_known() || !c.is_known()) return Interval::unknown();
  if constexpr (kOp == cast) {
    const Interval whole = Interval::of(ScoreType::int64, a.low, a.high);
    if (is_float) return Interval::of(type, a.low, a.high);
    if (whole.is_known())
      return Interval::of(type, interval::truncate(a.low), interval::truncate(a.high));
  }
  if constexpr (kOp == add) return Interval::of(type, a.low + b.low, a.high + b.high);
  if constexpr (kOp == subtract) return Interval::of(type, a.low - b.high, a.high - b.low);
  if constexpr (kOp == multiply) return interval::product(type, a, b, node.a == node.b);
  if constexpr (kOp == subtract_product) {
    const Interval term = interval::product(type, b, c, node.b == node.c);
    return Interval::of(type, a.low - term.high, a.high - term.low);
  }
  if constexpr (kOp == divide) return interval::quotient(type, a, b);
  if constexpr (kOp == fmod)
    return is_float ? Interval::unknown() : interval::remainder(type, a, b);
  if constexpr (kOp == abs) return interval::magnitude(a);
  if constexpr (kOp == minimum) return {min(a.low, b.low), min(a.high, b.high)};
  if constexpr (kOp == maximum) return {max(a.low, b.low), max(a.high, b.high)};
  if constexpr (kOp == index) return interval::index(a, b);
  if constexpr (kOp == shift_right) {
    const auto shifted = [&](double x) {
      return static_cast<double>(static_cast<i64>(x) >> static_cast<int>(b.low));
    };
    if (b.is_point() && 0 <= b.low && b.low < 32) return {shifted(a.low), shifted(a.high)};
  }
  if constexpr (kOp == floor || kOp == round || kOp == sqrt) return interval::rising<kOp>(a);
  return Interval::unknown();
}

}  // namespace rapt
