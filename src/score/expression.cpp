// The rules of promotion and differentiation.
#include "score/expression.hpp"

#include <algorithm>
#include <numbers>

namespace rapt::score {
namespace {

using enum ScoreOp;
constexpr int kZero = Graph::kZero;
constexpr int kOne = Graph::kOne;

/// The derivative of `r`, which is `op` of `a` and `b`, given theirs.
int derivative(Graph& g, ScoreOp op, int r, int a, int b, int da, int db) {
  const auto times = [&](int x, int y) { return g.term(multiply, x, y); };
  const auto over = [&](int x, int y) { return g.term(divide, x, y); };
  const auto plus = [&](int x, int y) { return g.term(add, x, y); };
  const auto minus = [&](int x, int y) { return g.term(subtract, x, y); };
  switch (op) {
    case add:
    case subtract:
      return g.term(op, da, db);
    case multiply:
      return plus(times(da, b), times(a, db));
    case divide:
      return over(minus(da, times(r, db)), b);
    case ScoreOp::fmod:
      return minus(da, times(db, over(minus(a, r), b)));
    case minimum:  // A tie goes to `a`, so `clamp` passes the gradient at its bounds.
      return g.term(ScoreOp::select, g.term(less, b, a), db, da);
    case maximum:
      return g.term(ScoreOp::select, g.term(less, a, b), db, da);
    case ScoreOp::pow: {
      // Neither factor may be 0 times infinity, where the exponent or the base is 0.
      const int by_a = g.term(ScoreOp::select, b, times(b, g.term(op, a, minus(b, kOne))), kZero);
      const int by_b = g.term(ScoreOp::select, a, times(r, g.term(ScoreOp::log, a)), kZero);
      return plus(times(da, by_a), times(db, by_b));
    }
    case ScoreOp::abs:
      return times(da, g.term(sign, a));
    case ScoreOp::sqrt:
      return over(da, plus(r, r));
    case ScoreOp::exp:
      return times(da, r);
    case ScoreOp::exp2:
      return times(times(da, r), g.scalar(std::numbers::ln2).value);
    case ScoreOp::expm1:
      return times(da, plus(r, kOne));
    case ScoreOp::log:
      return over(da, a);
    case ScoreOp::log1p:
      return over(da, plus(a, kOne));
    case ScoreOp::sin:
      return times(da, g.term(ScoreOp::cos, a));
    case ScoreOp::cos:
      return minus(kZero, times(da, g.term(ScoreOp::sin, a)));
    case ScoreOp::atan:
      return over(da, plus(times(a, a), kOne));
    case ScoreOp::tanh:
      return times(da, g.term(subtract_product, kOne, r, r));
    case sigmoid:
      return times(da, g.term(subtract_product, r, r, r));
    case ScoreOp::erf:
      return times(times(da, g.term(ScoreOp::exp, minus(kZero, times(a, a)))),
                   g.scalar(2 * std::numbers::inv_sqrtpi).value);
    default:
      return kZero;
  }
}

std::optional<int> either(Graph& graph, std::optional<int> a, std::optional<int> b) {
  if (a && b && a != b) return graph.term(bit_or, *a, *b);
  return a ? a : b;
}

}  // namespace

ScoreType Expression::type() const { return (*graph)[value].type; }

bool is_positive_integer(const Expression& a) {
  return a.type() != ScoreType::float32 && (*a.graph)[a.value].number > 0;
}

Expression as_type(const Expression& a, ScoreType type) {
  if (a.type() == type) return a;
  return {a.graph, a.graph->convert(a.value, type), {}, a.fault};
}

Expression apply(ScoreOp op, const Expression& a) { return apply(op, a, a); }

Expression apply(ScoreOp op, const Expression& a, const Expression& b) {
  Graph& graph = *a.graph;
  const ScoreType type = op >= subtract_product ? ScoreType::float32 : std::max(a.type(), b.type());
  const Expression x = as_type(a, type);
  const Expression y = as_type(b, type);
  Expression result{&graph, graph.term(op, x.value, y.value), {}, either(graph, x.fault, y.fault)};
  for (std::size_t i = 0; i < result.derivatives.size(); ++i) {
    const int da = x.derivatives.at(i);
    const int db = y.derivatives.at(i);
    if (da == kZero && db == kZero) continue;
    result.derivatives.at(i) = derivative(graph, op, result.value, x.value, y.value, da, db);
  }
  if (type != ScoreType::float32 && (op == divide || op == ScoreOp::fmod) &&
      !is_positive_integer(y)) {
    const Expression by_zero = compare(equal, y, graph.constant(0));
    result.fault = either(graph, result.fault, (graph.constant(0) - by_zero).value);
  }
  return result;
}

Expression compare(ScoreOp op, const Expression& a, const Expression& b) {
  return as_type(apply(op, a, b), ScoreType::int32);
}

Expression where(const Expression& condition, const Expression& a, const Expression& b) {
  Graph& graph = *a.graph;
  const auto choose = [&](int x, int y) {
    return graph.term(ScoreOp::select, graph.convert(condition.value, graph[x].type), x, y);
  };
  const Expression x = as_type(a, std::max(a.type(), b.type()));
  const Expression y = as_type(b, x.type());
  Expression result{&graph, choose(x.value, y.value), {}, condition.fault};
  std::ranges::transform(x.derivatives, y.derivatives, result.derivatives.begin(), choose);
  if (x.fault || y.fault) {
    const int none = graph.constant(0).value;
    const int chosen = choose(x.fault.value_or(none), y.fault.value_or(none));
    result.fault = either(graph, result.fault, chosen);
  }
  return result;
}

}  // namespace rapt::score
