// A score program: what is done to a product q . k, apart from the biases, to make it a score.
//
// A program is plain data. src/score builds and differentiates it. On a GPU it is part of a
// kernel's configuration, so the compiler turns it into straight-line code; the CPU interprets it.
// The values of its scalars and captured tensors arrive at run time, and never cause a compilation.
#pragma once

#include "rules/basics.hpp"

namespace rapt {

/// A captured tensor has one value for each sequence and head.
inline constexpr int kMaxCaptured = 2;

enum class ScoreOp : u8 {
  // Leaves. Those that need a number or an index have it in `a`.
  input,     ///< q . k before the biases, and the score after them.
  distance,  ///< The query's position among the keys, minus the key's index.
  constant,
  scalar,
  captured,
  // Operations on the earlier nodes `a`, `b` and `c`.
  add,
  subtract,
  multiply,
  divide,
  subtract_product,
  abs,
  sign,
  tanh,
};

struct ScoreNode {
  ScoreOp op = ScoreOp::input;
  u8 a = 0;
  u8 b = 0;
  u8 c = 0;

  [[nodiscard]] constexpr bool is_leaf() const { return op < ScoreOp::add; }
};

/// Calls `use` with the function of (a, b, c) that `op` stands for. `F` is a number, or a vector of
/// them on the CPU, and `Math` has its `abs` and `tanh`.
template <class F, class Math, class Use>
constexpr auto with_operation(ScoreOp op, Use use) {
  switch (op) {
    case ScoreOp::add:
      return use([](F a, F b, F) { return a + b; });
    case ScoreOp::subtract:
      return use([](F a, F b, F) { return a - b; });
    case ScoreOp::multiply:
      return use([](F a, F b, F) { return a * b; });
    case ScoreOp::divide:
      return use([](F a, F b, F) { return a / b; });
    case ScoreOp::subtract_product:
      return use([](F a, F b, F c) { return a - b * c; });
    case ScoreOp::abs:
      return use([](F a, F, F) { return Math::abs(a); });
    case ScoreOp::sign:
      return use([](F a, F, F) { return a == 0 ? a : a / Math::abs(a); });
    default:
      return use([](F a, F, F) { return Math::tanh(a); });
  }
}

/// A function of one score, with its derivatives. The nodes up to `value` compute the function.
struct ScoreFunction {
  static constexpr int kMaxNodes = 32;
  static constexpr u8 kNoNode = 0xff;

  ScoreNode nodes[kMaxNodes] = {};
  u8 value = kNoNode;     ///< `kNoNode`: the function leaves the score as it is.
  u8 by_score = kNoNode;  ///< The derivative. `kNoNode`: it is 1.
  u8 by_captured[kMaxCaptured] = {kNoNode, kNoNode};  ///< `kNoNode`: the tensor is not read.

  [[nodiscard]] constexpr bool is_identity() const { return value == kNoNode; }
  [[nodiscard]] constexpr bool has_unit_derivative() const { return by_score == kNoNode; }
  [[nodiscard]] constexpr bool captures(int tensor) const {
    return tensor >= 0 && by_captured[tensor] != kNoNode;
  }
  [[nodiscard]] constexpr bool reads_distance() const {
    for (const ScoreNode& node : nodes) {
      if (node.op == ScoreOp::distance) return true;
    }
    return false;
  }
};

/// What a gradient is taken with respect to: one of these, or the index of a captured tensor.
inline constexpr int kByScaledDot = -1;
inline constexpr int kByBias = -2;

/// score = after_bias(before_bias(scale * q . k) + biases). The biases stay outside the program,
/// because kernels load them a tile at a time. Unless it is the identity, `before_bias` applies the
/// scale itself. Planners see only the traits below.
struct ScoreProgram {
  ScoreFunction before_bias;
  ScoreFunction after_bias;

  /// How many of the two functions do anything. Each takes registers in the mainloop.
  [[nodiscard]] constexpr int function_count() const {
    return int{!before_bias.is_identity()} + int{!after_bias.is_identity()};
  }
  [[nodiscard]] constexpr bool is_identity() const { return function_count() == 0; }
  [[nodiscard]] constexpr bool has_unit_derivative() const {
    return before_bias.has_unit_derivative() && after_bias.has_unit_derivative();
  }
  [[nodiscard]] constexpr bool reads_positions() const {
    return before_bias.reads_distance() || after_bias.reads_distance();
  }

  // The two factors of the chain rule for `variable`, each as a node of its function, or `kNoNode`.

  [[nodiscard]] constexpr u8 factor_before_bias(int variable) const {
    if (before_bias.captures(variable)) return before_bias.by_captured[variable];
    return variable == kByScaledDot ? before_bias.by_score : ScoreFunction::kNoNode;
  }
  [[nodiscard]] constexpr u8 factor_after_bias(int variable) const {
    return after_bias.captures(variable) ? after_bias.by_captured[variable] : after_bias.by_score;
  }
};

/// The numbers that a program is run with.
struct ScoreScalars {
  static constexpr int kMaxScalars = 10;

  float scale = 1;
  float scalars[kMaxScalars] = {};
};

}  // namespace rapt
