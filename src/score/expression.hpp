// Builds a `ScoreFunction` from ordinary arithmetic, and differentiates it on the way.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "rules/score.hpp"

namespace rapt::score {

class Graph;

/// A value and its derivatives, by the score and by each captured tensor: forward-mode
/// differentiation. All are terms of `graph`.
struct Expression {
  Graph* graph = nullptr;
  int value = 0;
  std::array<int, 1 + kMaxCaptured> derivatives{};
};

Expression operator+(const Expression& a, const Expression& b);
Expression operator-(const Expression& a, const Expression& b);
Expression operator*(const Expression& a, const Expression& b);
Expression operator/(const Expression& a, const Expression& b);
Expression abs(const Expression& a);
Expression tanh(const Expression& a);

/// The terms of one function. Simplification looks at their structure and never at a scalar's
/// value, so that one kernel serves all values.
class Graph {
 public:
  static constexpr int kZero = 0;
  static constexpr int kOne = 1;

  /// The function's input is multiplied by any `scale` to give its score.
  explicit Graph(std::optional<double> scale);

  Expression score() { return {this, score_, {kOne}}; }
  Expression distance() { return {this, push({ScoreOp::distance})}; }
  Expression scalar(double value) { return {this, push({.op = ScoreOp::scalar, .number = value})}; }
  Expression captured(int tensor);

  /// A simplified term for an operation on others.
  int term(ScoreOp op, int a, int b = kZero, int c = kZero);

  /// The nodes that `result` needs. Terms made of scalars alone are computed here, in double
  /// precision, and added to `scalars`.
  [[nodiscard]] ScoreFunction function(const Expression& result, std::vector<float>& scalars) const;

 private:
  struct Term {
    ScoreOp op;
    int a = 0;
    int b = 0;
    int c = 0;
    std::optional<double> number;  ///< Set if the term is the same for all scores.
  };

  /// Returns the index of the term, which is added unless the graph has it.
  int push(const Term& term);
  int product(int a, int b);

  std::vector<Term> terms_;
  std::vector<int> captured_;
  int score_ = 0;
};

}  // namespace rapt::score
