#include "score/expression.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <stdexcept>
#include <tuple>
#include <utility>

namespace rapt::score {
namespace {

using enum ScoreOp;

struct DoubleMath {
  static double abs(double x) { return std::abs(x); }
  static double tanh(double x) { return std::tanh(x); }
};

/// `derivative(result, da, db)` is the derivative of the result, given those of the operands.
Expression apply(ScoreOp op, const Expression& a, const Expression& b, auto derivative) {
  Expression result{a.graph, a.graph->term(op, a.value, b.value)};
  for (std::size_t i = 0; i < result.derivatives.size(); ++i) {
    result.derivatives.at(i) = derivative(result.value, a.derivatives.at(i), b.derivatives.at(i));
  }
  return result;
}

}  // namespace

Expression operator+(const Expression& a, const Expression& b) {
  return apply(add, a, b, [&](int, int da, int db) { return a.graph->term(add, da, db); });
}

Expression operator-(const Expression& a, const Expression& b) {
  return apply(subtract, a, b,
               [&](int, int da, int db) { return a.graph->term(subtract, da, db); });
}

Expression operator*(const Expression& a, const Expression& b) {
  return apply(multiply, a, b, [&, &g = *a.graph](int, int da, int db) {
    return g.term(add, g.term(multiply, da, b.value), g.term(multiply, a.value, db));
  });
}

Expression operator/(const Expression& a, const Expression& b) {
  return apply(divide, a, b, [&, &g = *a.graph](int quotient, int da, int db) {
    return g.term(divide, g.term(subtract, da, g.term(multiply, quotient, db)), b.value);
  });
}

Expression abs(const Expression& a) {
  return apply(ScoreOp::abs, a, a, [&, &g = *a.graph](int, int da, int) {
    return g.term(multiply, da, g.term(sign, a.value));
  });
}

Expression tanh(const Expression& a) {
  return apply(ScoreOp::tanh, a, a, [&g = *a.graph](int result, int da, int) {
    return g.term(multiply, da, g.term(subtract_product, Graph::kOne, result, result));
  });
}

Graph::Graph(std::optional<double> scale)
    : terms_{{.op = constant, .a = 0, .number = 0}, {.op = constant, .a = 1, .number = 1}} {
  score_ = term(multiply, push({input}), scale ? scalar(*scale).value : kOne);
}

Expression Graph::captured(int tensor) {
  Expression result{this, push({ScoreOp::captured, tensor})};
  result.derivatives.at(1 + tensor) = kOne;
  captured_.push_back(tensor);
  return result;
}

int Graph::push(const Term& term) {
  const auto equal = std::ranges::find_if(terms_, [&](const Term& other) {
    return std::tie(other.op, other.a, other.b, other.c) ==
           std::tie(term.op, term.a, term.b, term.c);
  });
  // Two scalars are different terms even if their values are equal in this call.
  if (equal != terms_.end() && term.op != ScoreOp::scalar)
    return static_cast<int>(equal - terms_.begin());
  terms_.push_back(term);
  return static_cast<int>(terms_.size()) - 1;
}

int Graph::term(ScoreOp op, int a, int b, int c) {
  const Term right = terms_.at(b);
  if (op == multiply) return product(a, b);
  if (op == add && a == kZero) return b;
  if ((op == add || op == subtract) && b == kZero) return a;
  if (op == divide && a == kZero) return kZero;
  if (op == divide && a != kOne && right.number) return product(a, term(divide, kOne, b));
  if (op == subtract && right.op == multiply) return term(subtract_product, a, right.a, right.b);

  const auto x = terms_.at(a).number;
  const auto z = terms_.at(c).number;
  if (!x || !right.number || !z) return push({op, a, b, c});
  const auto compute = [&](auto operation) { return operation(*x, *right.number, *z); };
  return push({op, a, b, c, with_operation<double, DoubleMath>(op, compute)});
}

/// Gathers the scalar factors of a term into one. So `cap * tanh(score / cap)` multiplies the input
/// once, by scale / cap, and its derivative is 1 - tanh^2 with no factor at all.
int Graph::product(int a, int b) {
  if (a == kZero || b == kZero) return kZero;
  if (a == kOne || b == kOne) return a == kOne ? b : a;
  if (!terms_.at(b).number && terms_.at(a).number) std::swap(a, b);
  const Term left = terms_.at(a);
  const Term right = terms_.at(b);
  if (!right.number) return push({multiply, a, b});
  if (left.op == divide && left.a == kOne && left.b == b) return kOne;
  if (left.number) return push({multiply, a, b, kZero, *left.number * *right.number});
  if (left.op == multiply && terms_.at(left.b).number) return product(left.a, product(left.b, b));
  return push({multiply, a, b});
}

ScoreFunction Graph::function(const Expression& result, std::vector<float>& scalars) const {
  ScoreFunction function;
  if (result.value == score_) return function;
  std::map<int, u8> node_of;
  const auto place = [&](auto& self, int index) -> u8 {
    if (node_of.contains(index)) return node_of[index];
    const Term& term = terms_.at(index);
    ScoreNode node{term.op, static_cast<u8>(term.a)};
    if (term.number && term.op != constant) {
      node = {ScoreOp::scalar, static_cast<u8>(scalars.size())};
      scalars.push_back(static_cast<float>(*term.number));
    } else if (!node.is_leaf()) {
      node = {term.op, self(self, term.a), self(self, term.b), self(self, term.c)};
    }
    const auto position = static_cast<u8>(node_of.size());
    if (position == ScoreFunction::kMaxNodes || scalars.size() > ScoreScalars::kMaxScalars) {
      throw std::length_error("a score program has too many nodes or scalars");
    }
    function.nodes[position] = node;
    return node_of[index] = position;
  };
  function.value = place(place, result.value);
  if (result.derivatives[0] != kOne) function.by_score = place(place, result.derivatives[0]);
  for (const int tensor : captured_) {
    function.by_captured[tensor] = place(place, result.derivatives.at(1 + tensor));
  }
  return function;
}

}  // namespace rapt::score
