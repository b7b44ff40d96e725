// A score program: what is done to q . k, apart from the biases, to make it a score.
//
// A program is plain data. src/score builds and differentiates it. A GPU kernel has its nodes as
// constants, so the compiler turns them into straight-line code; the CPU interprets them. The
// values of its scalars and tensors arrive at run time, and never cause a compilation.
#pragma once

#include "rules/score_ops.hpp"

namespace rapt {

/// A captured tensor has one value for each sequence and head.
inline constexpr int kMaxCaptured = 2;
/// A table is a tensor that a caller's function indexes as it likes.
inline constexpr int kMaxTables = 8;
inline constexpr int kMaxLookups = 8;

/// What the value of a node varies with, within a sequence and head.
enum ScoreAxes : u8 { kVariesByQuery = 1, kVariesByKey = 2 };

struct ScoreNode {
  static constexpr u8 kNone = 0xff;

  ScoreOp op = ScoreOp::input;
  ScoreType type = ScoreType::float32;
  u8 a = 0;
  u8 b = 0;
  u8 c = 0;
  u8 axes = 0;

  constexpr bool operator==(const ScoreNode&) const = default;
};

/// A function of one score. Its nodes from `first` to `value` compute it, and those that follow
/// compute its derivatives.
struct ScoreFunction {
  static constexpr u8 kNoNode = ScoreNode::kNone;

  u8 first = 0;
  u8 value = kNoNode;  ///< `kNoNode`: the function leaves the score as it is.
  /// The derivative. `kNoNode`: the function adds a term that does not depend on the score.
  u8 by_score = kNoNode;
  u8 by_captured[kMaxCaptured] = {kNoNode, kNoNode};  ///< `kNoNode`: the tensor is not read.
  bool reads_distance = false;

  [[nodiscard]] constexpr bool is_identity() const { return value == kNoNode; }
  [[nodiscard]] constexpr bool has_unit_derivative() const { return by_score == kNoNode; }
  [[nodiscard]] constexpr bool captures(int tensor) const {
    return tensor >= 0 && tensor < kMaxCaptured && by_captured[tensor] != kNoNode;
  }
};

/// A place where the function after the biases reads a table that needs a gradient.
struct Lookup {
  u8 table = 0;
  u8 element = 0;  ///< The node that numbers the element, as in a contiguous table.
  u8 factor = 0;   ///< The node with the function's derivative by that element.

  // If it `is_scattered`, the element is base + slot * step. Of these three nodes, only the slot
  // varies within a sequence and head.
  u8 slot = ScoreNode::kNone;
  u8 base = ScoreNode::kNone;
  u8 step = ScoreNode::kNone;

  /// Whether the element is a function of more than the query, the key or their difference alone.
  [[nodiscard]] constexpr bool is_scattered() const { return slot != ScoreNode::kNone; }
};

/// What a gradient is taken with respect to: one of these, the index of a captured tensor, or
/// `kByLookup` plus the index of a lookup.
inline constexpr int kByScaledDot = -1;
inline constexpr int kByBias = -2;
inline constexpr int kByLookup = kMaxCaptured;

/// score = after_bias(before_bias(scale * q . k) + biases). The biases stay outside the program,
/// because kernels load them a tile at a time. Unless it is the identity, `before_bias` applies the
/// scale itself. Planners see only the traits below.
struct ScoreProgram {
  ScoreFunction before_bias;
  ScoreFunction after_bias;
  u8 id[8] = {};  ///< Of the nodes, which are too many for a configuration: see score/registry.hpp.
  Lookup lookups[kMaxLookups];
  u8 lookup_count = 0;
  /// A caller wrote it, so it may give NaN at masked positions, and so may its derivatives.
  bool is_custom = false;
  bool can_fault = false;  ///< It may give `kBadScore`.
  u8 padding = 0;

  /// How many of the two functions do anything. Each takes registers in the mainloop.
  [[nodiscard]] constexpr int function_count() const {
    return int{!before_bias.is_identity()} + int{!after_bias.is_identity()};
  }
  [[nodiscard]] constexpr bool is_identity() const { return function_count() == 0; }
  [[nodiscard]] constexpr bool has_unit_derivative() const {
    return before_bias.has_unit_derivative() && after_bias.has_unit_derivative();
  }
  [[nodiscard]] constexpr bool reads_positions() const {
    return before_bias.reads_distance || after_bias.reads_distance;
  }

  // The two factors of the chain rule for `variable`, each as a node of its function, or `kNoNode`.

  [[nodiscard]] constexpr u8 factor_before_bias(int variable) const {
    if (before_bias.captures(variable)) return before_bias.by_captured[variable];
    return variable == kByScaledDot ? before_bias.by_score : ScoreFunction::kNoNode;
  }
  [[nodiscard]] constexpr u8 factor_after_bias(int variable) const {
    if (variable >= kByLookup) return lookups[variable - kByLookup].factor;
    return after_bias.captures(variable) ? after_bias.by_captured[variable] : after_bias.by_score;
  }
};

/// The numbers that a program is run with, the sizes and strides of its tables among them.
struct ScoreScalars {
  static constexpr int kMaxWords = 95;

  float scale = 1;
  u32 words[kMaxWords] = {};

  template <class T>
  [[nodiscard]] constexpr T at(int word) const {
    if constexpr (sizeof(T) == 8) {
      return static_cast<T>(u64{words[word + 1]} << 32 | words[word]);
    } else {
      return __builtin_bit_cast(T, words[word]);
    }
  }
};

}  // namespace rapt
