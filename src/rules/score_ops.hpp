// The operations of a score program, on one number. Every back end computes them with this code.
#pragma once

#include "rules/basics.hpp"

#ifndef __CUDA_ARCH__
#include <cmath>
#endif

namespace rapt {

/// In the order of promotion. A truth value is an int32 that is 0 or 1.
enum class ScoreType : u8 { int32, int64, float32 };

enum class ScoreOp : u8 {
  // Leaves. Those that need a number or an index have it in `a`.
  input,     ///< q . k before the biases, and the score after them.
  distance,  ///< The query's position among the keys, minus the key's index.
  sequence,
  head,
  query,
  key,
  constant,
  bad,       ///< `kBadScore`.
  scalar,    ///< From word `a` of `ScoreScalars` on.
  captured,  ///< A per-head tensor.
  // These two have the one operand `a`, which may be of another type.
  cast,
  load,  ///< An element of table `b`, whose `Scalar` type is `c`.
  // Operations on the earlier nodes `a`, `b` and `c`, which have the type of the result.
  add,
  subtract,
  multiply,
  divide,  ///< Integers round towards 0.
  fmod,
  abs,
  minimum,
  maximum,
  less,
  equal,
  select,
  // Only for integers.
  index,  ///< `a` as an index along an axis of size `b`, or -1 if it is out of range.
  bit_and,
  bit_or,
  bit_xor,
  shift_left,
  shift_right,
  // Only for floats.
  subtract_product,
  sign,
  floor,
  round,
  sqrt,
  pow,
  exp,
  exp2,
  expm1,
  log,
  log1p,
  sin,
  cos,
  atan,
  tanh,
  sigmoid,
  erf,
};

/// The bits of the NaN that a score becomes if it needs an index out of range, or divides by 0.
inline constexpr u32 kBadScore = 0x7fc0bad0;

constexpr u32 as_unsigned(int value) { return value; }
constexpr u64 as_unsigned(i64 value) { return value; }

/// Integer operations wrap around and never trap, since they also run on positions that are masked.
template <ScoreOp kOp, class T>
constexpr T operate_on_integers(T a, T b) {
  constexpr T kBits = 8 * sizeof(T);
  const auto x = as_unsigned(a);
  if constexpr (kOp == ScoreOp::add) return static_cast<T>(x + b);
  if constexpr (kOp == ScoreOp::subtract) return static_cast<T>(x - b);
  if constexpr (kOp == ScoreOp::multiply) return static_cast<T>(x * b);
  if constexpr (kOp == ScoreOp::divide) return b == 0 || b == -1 ? static_cast<T>(x * b) : a / b;
  if constexpr (kOp == ScoreOp::fmod) return b == 0 || b == -1 ? 0 : a % b;
  if constexpr (kOp == ScoreOp::abs) return a < 0 ? static_cast<T>(0 - x) : a;
  if constexpr (kOp == ScoreOp::index) return a < -b || a >= b ? -1 : a < 0 ? a + b : a;
  if constexpr (kOp == ScoreOp::bit_and) return a & b;
  if constexpr (kOp == ScoreOp::bit_or) return a | b;
  if constexpr (kOp == ScoreOp::bit_xor) return a ^ b;
  if constexpr (kOp == ScoreOp::shift_left) return b < 0 || b >= kBits ? 0 : static_cast<T>(x << b);
  if constexpr (kOp == ScoreOp::shift_right) return a >> (b < 0 || b >= kBits ? kBits - 1 : b);
  return 0;
}

/// `T` is double where the host combines scalars, and keeps that precision through arithmetic.
template <ScoreOp kOp, class T>
constexpr T operate_on_floats(T a, T b, T c) {
  const auto x = static_cast<float>(a);
  if constexpr (kOp == ScoreOp::add) return a + b;
  if constexpr (kOp == ScoreOp::subtract) return a - b;
  if constexpr (kOp == ScoreOp::multiply) return a * b;
  if constexpr (kOp == ScoreOp::divide) return a / b;
  if constexpr (kOp == ScoreOp::subtract_product) return a - b * c;
  if constexpr (kOp == ScoreOp::fmod) return fmodf(x, static_cast<float>(b));
  if constexpr (kOp == ScoreOp::pow) return powf(x, static_cast<float>(b));
  if constexpr (kOp == ScoreOp::abs) return fabsf(x);
  if constexpr (kOp == ScoreOp::sign) return a > 0 ? 1 : a < 0 ? -1 : 0;
  if constexpr (kOp == ScoreOp::floor) return floorf(x);
  if constexpr (kOp == ScoreOp::round) return rintf(x);
  if constexpr (kOp == ScoreOp::sqrt) return sqrtf(x);
  if constexpr (kOp == ScoreOp::exp) return expf(x);
  if constexpr (kOp == ScoreOp::exp2) return exp2f(x);
  if constexpr (kOp == ScoreOp::expm1) return expm1f(x);
  if constexpr (kOp == ScoreOp::log) return logf(x);
  if constexpr (kOp == ScoreOp::log1p) return log1pf(x);
  if constexpr (kOp == ScoreOp::sin) return sinf(x);
  if constexpr (kOp == ScoreOp::cos) return cosf(x);
  if constexpr (kOp == ScoreOp::atan) return atanf(x);
  if constexpr (kOp == ScoreOp::tanh) return tanhf(x);
  if constexpr (kOp == ScoreOp::sigmoid) return 1 / (1 + expf(-x));
  if constexpr (kOp == ScoreOp::erf) return erff(x);
  return 0;
}

template <ScoreOp kOp, class T>
constexpr T operate(T a, T b, T c) {
  // As in PyTorch, a NaN wins either comparison.
  [[maybe_unused]] const bool is_nan = a != a;  // NOLINT(misc-redundant-expression)
  if constexpr (kOp == ScoreOp::minimum) return a < b || is_nan ? a : b;
  if constexpr (kOp == ScoreOp::maximum) return a > b || is_nan ? a : b;
  if constexpr (kOp == ScoreOp::less) return a < b ? 1 : 0;
  if constexpr (kOp == ScoreOp::equal) return a == b ? 1 : 0;
  if constexpr (kOp == ScoreOp::select) return a != 0 ? b : c;
  if constexpr (T{1} / 2 == 0) {
    return operate_on_integers<kOp>(a, b);
  } else {
    return operate_on_floats<kOp>(a, b, c);
  }
}

/// Calls `use.operator()<op>()`, for an operation that `operate` has.
template <ScoreOp kFirst = ScoreOp::add, class Use>
constexpr auto with_operation(ScoreOp op, Use use) {
  if constexpr (kFirst != ScoreOp::erf) {
    constexpr auto kNext = static_cast<ScoreOp>(static_cast<u8>(kFirst) + 1);
    if (op != kFirst) return with_operation<kNext>(op, use);
  }
  return use.template operator()<kFirst>();
}

}  // namespace rapt
