// The terms of a function: how they are made, simplified, and written out as nodes.
#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <tuple>
#include <utility>

#include "core/check.hpp"
#include "rules/score_facts.hpp"
#include "score/expression.hpp"
#include "score/registry.hpp"

namespace rapt::score {
namespace {

using enum ScoreOp;
using enum ScoreType;

}  // namespace

Graph::Graph(std::optional<double> scale) {
  constant(kZero, float32);
  constant(kOne, float32);
  score_ = push({.op = input, .axes = kVariesByQuery | kVariesByKey, .follows_score = true});
  if (scale) score_ = product(score_, scalar(*scale).value);
}

Expression Graph::position(ScoreOp op) {
  const bool both = op == ScoreOp::distance;
  const u8 axes =
      (both || op == query ? kVariesByQuery : 0) | (both || op == key ? kVariesByKey : 0);
  return {this, push({.op = op, .type = both ? float32 : int32, .axes = axes})};
}

Expression Graph::constant(int value, ScoreType type) {
  return {this, push({.op = ScoreOp::constant, .type = type, .a = value, .number = value})};
}

Expression Graph::scalar(double value, ScoreType type) {
  // Two scalars are different terms even if their values are equal in this call.
  terms_.push_back({.op = ScoreOp::scalar, .type = type, .number = value});
  return {this, static_cast<int>(terms_.size()) - 1};
}

Expression Graph::captured(int tensor) {
  Expression result{this, push({.op = ScoreOp::captured, .a = tensor})};
  result.derivatives.at(1 + tensor) = kOne;
  captured_.push_back(tensor);
  return result;
}

Expression Graph::detach(const Expression& a) {
  has_steps_ |= terms_.at(a.value).follows_score;
  return {this, a.value, {}, a.fault};
}

Expression Graph::load(int table, const TableSpec& spec, std::span<const Expression> indices) {
  const auto known = [&](int axis, std::optional<double> number) -> Expression {
    return {this, push({ScoreOp::scalar, int32, 1 + table, axis, int{number.has_value()}, number})};
  };
  Expression offset = constant(0);
  Expression element = offset;
  Expression fault = offset;
  std::vector<Expression> safe_indices;
  std::vector<Expression> sizes;
  for (int axis = 0; axis < spec.shape.rank(); ++axis) {
    const Expression size = known(axis, spec.shape[axis]);
    const Expression checked = as_type(apply(ScoreOp::index, indices[axis], size), int32);
    const Expression safe = apply(maximum, checked, constant(0));
    const Expression step = safe * known(axis, std::nullopt);
    offset = axis == 0 ? step : offset + step;
    element = axis == 0 ? safe : element * size + safe;
    fault = axis == 0 ? checked : apply(bit_or, fault, checked);
    safe_indices.push_back(safe);
    sizes.push_back(size);
  }
  const bool is_float = spec.type > Scalar::int64;
  const ScoreType type = is_float ? float32 : spec.type == Scalar::int64 ? int64 : int32;
  Expression result{
      this, push_operation({ScoreOp::load, type, offset.value, table, static_cast<int>(spec.type)},
                           {offset.value})};
  if (!indices.empty())
    result.fault = fault.fault ? term(bit_or, fault.value, *fault.fault) : fault.value;
  if (!spec.gradient) return result;

  const auto is_same = [&](const LookupTerms& other) {
    return other.table == table && other.element == element.value;
  };
  const auto index = std::ranges::find_if(lookups_, is_same) - lookups_.begin();
  if (index == kMaxLookups) {
    bad_value("score_mod indexes tensors that need gradients more than ", kMaxLookups, " times");
  }
  if (index == std::ssize(lookups_))
    lookups_.push_back(split_element({table, element.value}, safe_indices, sizes));
  result.derivatives.at(1 + kByLookup + index) = kOne;
  return result;
}

/// The slot counts through the axes from the first whose index varies to the last.
Graph::LookupTerms Graph::split_element(LookupTerms lookup, std::span<const Expression> indices,
                                        std::span<const Expression> sizes) {
  if (terms_.at(lookup.element).axes != (kVariesByQuery | kVariesByKey)) return lookup;
  Range varying{static_cast<int>(indices.size()), 0};
  for (int axis = 0; axis < std::ssize(indices); ++axis) {
    if (terms_.at(indices[axis].value).axes != 0) varying = {min(varying.begin, axis), axis + 1};
  }
  Expression slot = indices[varying.begin];
  Expression base = varying.begin == 0 ? constant(0) : indices[0];
  Expression step = constant(1);
  for (int axis = 0; axis < std::ssize(indices); ++axis) {
    const bool inside = varying.contains(axis);
    if (inside && axis > varying.begin) slot = slot * sizes[axis] + indices[axis];
    if (axis > 0) base = inside ? base * sizes[axis] : base * sizes[axis] + indices[axis];
    if (axis >= varying.end) step = step * sizes[axis];
  }
  lookup.slot = slot.value;
  lookup.base = base.value;
  lookup.step = step.value;
  return lookup;
}

int Graph::push(const Term& term) {
  const auto equal = std::ranges::find_if(terms_, [&](const Term& other) {
    return std::tie(other.op, other.type, other.a, other.b, other.c) ==
           std::tie(term.op, term.type, term.a, term.b, term.c);
  });
  if (equal != terms_.end()) return static_cast<int>(equal - terms_.begin());
  terms_.push_back(term);
  return static_cast<int>(terms_.size()) - 1;
}

int Graph::push_operation(Term term, std::initializer_list<int> operands) {
  for (const int operand : operands) {
    term.axes |= terms_.at(operand).axes;
    term.follows_score |= terms_.at(operand).follows_score;
  }
  const auto steps = {ScoreOp::cast,  less,           equal,        sign,
                      ScoreOp::floor, ScoreOp::round, ScoreOp::fmod};
  has_steps_ |= term.follows_score && std::ranges::count(steps, term.op) > 0;
  return push(term);
}

int Graph::convert(int a, ScoreType type) {
  const Term from = terms_.at(a);
  if (from.type == type) return a;
  if (from.op == ScoreOp::constant) return constant(from.a, type).value;
  const bool folds = from.number && type > from.type;
  return push_operation({ScoreOp::cast, type, a, a, a, folds ? from.number : std::nullopt}, {a});
}

int Graph::term(ScoreOp op, int a, int b, int c) {
  const Term left = terms_.at(a);
  const Term right = terms_.at(b);
  Term result{op, left.type, a, b, c};
  if (op == ScoreOp::select && b == c) return b;
  if (left.type != float32) return push_operation(result, {a, b, c});

  if (op == multiply) return product(a, b);
  if (op == add && a == kZero) return b;
  if ((op == add || op == subtract) && b == kZero) return a;
  if (op == divide && a == kZero) return kZero;
  if (op == divide && left.follows_score && right.number) return product(a, term(divide, kOne, b));
  if (op == subtract && right.op == multiply && !right.number) {
    return term(subtract_product, a, right.a, right.b);
  }
  if (const auto z = terms_.at(c).number; left.number && right.number && z) {
    result.number = with_operation(op, [x = *left.number, y = *right.number,
                                        z = *z]<ScoreOp kOp>() { return operate<kOp>(x, y, z); });
  }
  return push_operation(result, {a, b, c});
}

/// Gathers the scalar factors of a term in the score into one. So `cap * tanh(score / cap)`
/// multiplies the input once, by scale / cap, and its derivative is 1 - tanh^2 with no factor at
/// all. Other terms keep their order, since they may be rounded to an index.
int Graph::product(int a, int b) {
  if (a == kZero || b == kZero) return kZero;
  if (a == kOne || b == kOne) return a == kOne ? b : a;
  if (!terms_.at(b).number && terms_.at(a).number) std::swap(a, b);
  const Term left = terms_.at(a);
  const Term right = terms_.at(b);
  if (right.number && left.number) {
    if (left.op == divide && left.a == kOne && left.b == b) return kOne;
    return push({multiply, float32, a, b, b, *left.number * *right.number});
  }
  if (right.number && left.follows_score && left.op == multiply && terms_.at(left.b).number) {
    return product(left.a, product(left.b, b));
  }
  return push_operation({multiply, float32, a, b, b}, {a, b});
}

/// Writes the terms that each result needs as nodes, and their numbers as scalars.
class Graph::Writer {
 public:
  explicit Writer(Problem& problem) : problem_(problem) {}

  ScoreFunction write(const Expression& result) {
    Graph& graph = *(graph_ = result.graph);
    node_of_.clear();
    function_ = {.first = static_cast<u8>(nodes.size())};
    if (result.value == graph.score_ && !result.fault && !graph.has_steps_) return {};
    const bool adds = result.derivatives[0] == kOne && !graph.has_steps_;
    int value = result.value;
    if (result.fault) {
      const int is_bad = graph.term(less, *result.fault, graph.constant(0).value);
      value = graph.term(ScoreOp::select, graph.convert(is_bad, float32), graph.push({bad}), value);
      problem_.program.can_fault = true;
    }
    function_.value = place(value);
    if (!adds) function_.by_score = place(result.derivatives[0]);
    for (const int tensor : graph.captured_) {
      function_.by_captured[tensor] = place(result.derivatives.at(1 + tensor));
    }
    for (std::size_t i = 0; i < graph.lookups_.size(); ++i) {
      const int factor = result.derivatives.at(1 + kByLookup + i);
      if (factor == kZero) continue;
      ScoreProgram& program = problem_.program;
      program.lookups[program.lookup_count++] = write(graph.lookups_[i], factor);
    }
    return function_;
  }

  std::vector<ScoreNode> nodes;

 private:
  Lookup write(const LookupTerms& terms, int factor) {
    Lookup lookup{static_cast<u8>(terms.table), place(terms.element), place(factor)};
    const ScoreAnalysis facts(nodes.data(), lookup.element + 1);
    if (facts[lookup.element].varies < Varies::by_both) return lookup;
    lookup.slot = place(terms.slot);
    lookup.base = place(terms.base);
    lookup.step = place(terms.step);
    return lookup;
  }

  u8 place(int index) {
    if (node_of_.contains(index)) return node_of_[index];
    const Term term = (*graph_)[index];
    ScoreNode node{term.op,
                   term.type,
                   static_cast<u8>(term.a),
                   static_cast<u8>(term.b),
                   static_cast<u8>(term.c),
                   term.axes};
    if (term.op == ScoreOp::scalar || (term.number && term.op != ScoreOp::constant)) {
      node = {ScoreOp::scalar, term.type, store(term)};
    } else if (term.op >= ScoreOp::cast) {
      node.a = place(term.a);
      if (term.op != ScoreOp::load) node.b = place(term.b);
      if (term.op != ScoreOp::load) node.c = place(term.c);
    }
    if (nodes.size() == ScoreNode::kNone) {
      bad_value("score_mod is too long: with its derivatives it may take ", int{ScoreNode::kNone},
                " operations");
    }
    function_.reads_distance |= term.op == ScoreOp::distance;
    nodes.push_back(node);
    return node_of_[index] = static_cast<u8>(nodes.size() - 1);
  }

  /// A scalar without a number is the stride of axis `b` of table `a - 1`, which each call sets.
  u8 store(const Term& term) {
    const int first = std::exchange(words_, words_ + (term.type == int64 ? 2 : 1));
    if (words_ > ScoreScalars::kMaxWords) {
      bad_value("score_mod has too many numbers: with two for each axis of its tensors, it may ",
                "have ", ScoreScalars::kMaxWords);
    }
    u32* const words = &problem_.score.words[first];
    if (!term.number) {
      problem_.table_strides.push_back({term.a - 1, term.b, first});
    } else if (term.type == float32) {
      *words = std::bit_cast<u32>(static_cast<float>(*term.number));
    } else {
      const auto bits = static_cast<u64>(static_cast<i64>(*term.number));
      for (int i = 0; first + i < words_; ++i) words[i] = static_cast<u32>(bits >> 32 * i);
    }
    return static_cast<u8>(first);
  }

  Problem& problem_;
  Graph* graph_ = nullptr;
  ScoreFunction function_;
  std::map<int, u8> node_of_;
  int words_ = 0;
};

void Graph::finish(const Expression& before_bias, const Expression& after_bias, Problem& problem) {
  Writer writer(problem);
  problem.program.before_bias = writer.write(before_bias);
  problem.program.after_bias = writer.write(after_bias);
  const u64 id = Registry::get().add(writer.nodes);
  std::memcpy(problem.program.id, &id, sizeof id);
  problem.nodes = Registry::get().nodes(id).data();
}

}  // namespace rapt::score
