// Builds a `ScoreFunction` from ordinary arithmetic, and differentiates it on the way.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "core/problem.hpp"

namespace rapt::score {

class Graph;

/// A value and its derivatives (forward-mode differentiation). All are terms of `graph`.
struct Expression {
  Graph* graph = nullptr;
  int value = 0;
  /// By the score, and then by each variable from 0 on: see `kByLookup`.
  std::array<int, 1 + kByLookup + kMaxLookups> derivatives{};
  /// An int32 term that is negative where the value needs a bad index or divides by 0.
  std::optional<int> fault{};

  [[nodiscard]] ScoreType type() const;
};

/// Any operation of `operate`, on operands that are first promoted to one type.
Expression apply(ScoreOp op, const Expression& a);
Expression apply(ScoreOp op, const Expression& a, const Expression& b);
/// Whether it is a number that is known on the host. Dividing by one takes a third of the nodes.
bool is_positive_integer(const Expression& a);
Expression as_type(const Expression& a, ScoreType type);
/// `op` is `less` or `equal`. The result is an int32.
Expression compare(ScoreOp op, const Expression& a, const Expression& b);
/// Only the chosen side's derivatives and faults count. `condition` is 0 or 1.
Expression where(const Expression& condition, const Expression& a, const Expression& b);

inline Expression operator+(const Expression& a, const Expression& b) {
  return apply(ScoreOp::add, a, b);
}
inline Expression operator-(const Expression& a, const Expression& b) {
  return apply(ScoreOp::subtract, a, b);
}
inline Expression operator*(const Expression& a, const Expression& b) {
  return apply(ScoreOp::multiply, a, b);
}
inline Expression operator/(const Expression& a, const Expression& b) {
  return apply(ScoreOp::divide, a, b);
}
inline Expression abs(const Expression& a) { return apply(ScoreOp::abs, a); }
inline Expression tanh(const Expression& a) { return apply(ScoreOp::tanh, a); }

/// The terms of one function. Simplification looks at their structure and never at a scalar's
/// value, so that one kernel serves all values.
class Graph {
 public:
  // Floats.
  static constexpr int kZero = 0;
  static constexpr int kOne = 1;

  struct Term {
    ScoreOp op;
    ScoreType type = ScoreType::float32;
    int a = 0;
    int b = 0;
    int c = 0;
    std::optional<double> number{};  ///< Set if the plan knows its value.
    u8 axes = 0;
    bool follows_score = false;
  };

  /// The function's input is multiplied by any `scale` to give its score.
  explicit Graph(std::optional<double> scale);

  Expression score() { return {this, score_, {kOne}}; }
  Expression distance() { return position(ScoreOp::distance); }
  /// `op` is `distance`, `sequence`, `head`, `query` or `key`.
  Expression position(ScoreOp op);
  /// A number from 0 to 255 that is part of the function's structure.
  Expression constant(int value, ScoreType type = ScoreType::int32);
  Expression scalar(double value, ScoreType type = ScoreType::float32);
  Expression captured(int tensor);
  /// The same value, with no derivatives.
  Expression detach(const Expression& a);
  /// There is an index for each axis of the table.
  Expression load(int table, const TableSpec& spec, std::span<const Expression> indices);

  /// A simplified term for an operation on others, which have its type.
  int term(ScoreOp op, int a, int b, int c);
  int term(ScoreOp op, int a, int b) { return term(op, a, b, b); }
  int term(ScoreOp op, int a) { return term(op, a, a); }
  int convert(int a, ScoreType type);
  [[nodiscard]] const Term& operator[](int index) const { return terms_.at(index); }

  /// Makes the two results the program of `problem`, and sets its scalars. Terms made of scalars
  /// alone are computed here, in double precision.
  static void finish(const Expression& before_bias, const Expression& after_bias, Problem& problem);

 private:
  class Writer;

  /// A `Lookup`, in terms.
  struct LookupTerms {
    int table = 0;
    int element = 0;
    int slot = 0;
    int base = 0;
    int step = 0;
  };

  /// `indices` are in range, and `sizes` are the table's.
  LookupTerms split_element(LookupTerms lookup, std::span<const Expression> indices,
                            std::span<const Expression> sizes);

  /// Returns the index of the term, which is added unless the graph has it.
  int push(const Term& term);
  /// The same for an operation, which varies with whatever its operands do.
  int push_operation(Term term, std::initializer_list<int> operands);
  int product(int a, int b);

  std::vector<Term> terms_;
  std::vector<int> captured_;
  std::vector<LookupTerms> lookups_;
  int score_ = 0;
  bool has_steps_ = false;  ///< Something depends on the score without having a derivative.
};

}  // namespace rapt::score
