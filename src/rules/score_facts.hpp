// What the structure of a score program says about its nodes. A GPU kernel finds it at compile
// time.
#pragma once

#include "rules/score.hpp"

namespace rapt {

/// What a node's value depends on, within a sequence and head. The diagonal is key - query.
enum class Varies : u8 { never, by_query, by_key, by_diagonal, by_both, by_score };

struct NodeFacts {
  Varies varies = Varies::never;
  /// It is an integer that changes by these steps from one query, and one key, to the next.
  bool is_linear = false;
  int query_step = 0;
  int key_step = 0;
  int cost = 0;     ///< Roughly, the instructions that it and its operands take at a new position.
  int gathers = 0;  ///< The longest chain of loads for each score that it needs.
  bool is_proportional = false;  ///< It is the input times numbers that never vary.
  /// Unless the input is NaN, it is finite at masked scores if it is at the others.
  bool is_bounded = false;
};

template <class T>
struct PerNode {
  T of[ScoreNode::kNone] = {};
};

/// With more instructions for each score, a copy of a program for each of a fragment's registers
/// would take the compiler many seconds.
inline constexpr int kMostInstructions = 60;

/// Roughly, on a GPU. An operation that branches counts as more than the most.
constexpr int instructions_of(const ScoreNode& node) {
  using enum ScoreOp;
  const bool divides = node.op == divide || node.op == fmod;
  const bool is_plain = node.op == exp || node.op == exp2 || node.op == tanh || node.op == log;
  if (node.type != ScoreType::int32 && (divides || (node.op >= sqrt && !is_plain)))
    return kMostInstructions + 1;
  if (node.type == ScoreType::float32 && node.op == abs) return 0;
  return divides || is_plain ? 15 : 1;
}

/// Calls `visit(index)` once for each node that this one reads.
template <class Visit>
constexpr void for_each_argument(const ScoreNode& node, Visit visit) {
  if (node.op < ScoreOp::cast) return;
  visit(node.a);
  if (node.op == ScoreOp::load) return;
  if (node.b != node.a) visit(node.b);
  if (node.c != node.b && node.c != node.a) visit(node.c);
}

class ScoreAnalysis {
 public:
  /// Of the first `count` nodes.
  constexpr ScoreAnalysis(const ScoreNode* nodes, int count) {
    for (int i = 0; i < count; ++i)
      facts_.of[i] =
          nodes[i].op < ScoreOp::cast ? of_leaf(nodes[i].op) : of_operation(nodes, nodes[i]);
  }

  constexpr const NodeFacts& operator[](int node) const { return facts_.of[node]; }

  /// Whether all the scores of a row, column or diagonal that read one element also have one
  /// factor.
  [[nodiscard]] constexpr bool has_common_factor(const Lookup& lookup) const {
    const Varies varies = facts_.of[lookup.factor].varies;
    return varies == Varies::never ||
           (!lookup.is_scattered() && varies == facts_.of[lookup.element].varies);
  }

  /// 1 if the node is key - query, -1 if it is query - key, and otherwise 0. It may be cast to
  /// float.
  static constexpr int difference_sign(const ScoreNode* nodes, ScoreNode node) {
    if (node.op == ScoreOp::cast && node.type == ScoreType::float32) node = nodes[node.a];
    if (node.op != ScoreOp::subtract) return 0;
    const ScoreOp a = nodes[node.a].op;
    const ScoreOp b = nodes[node.b].op;
    return int{a == ScoreOp::key && b == ScoreOp::query} -
           int{a == ScoreOp::query && b == ScoreOp::key};
  }

 private:
  // A chain of sums can double these at each node, so they stop short of overflowing.
  static constexpr int kHugeCost = 1000;
  static constexpr int kLongestStep = 1000;

  static constexpr NodeFacts of_leaf(ScoreOp op) {
    using enum ScoreOp;
    if (op == input) return {.varies = Varies::by_score, .is_proportional = true};
    if (op == distance) return {.varies = Varies::by_diagonal, .cost = 1};
    if (op == query)
      return {.varies = Varies::by_query, .is_linear = true, .query_step = 1, .cost = 1};
    if (op == key) return {.varies = Varies::by_key, .is_linear = true, .key_step = 1, .cost = 1};
    return {.is_linear = true, .is_bounded = op == constant || op == scalar};
  }

  [[nodiscard]] constexpr NodeFacts of_operation(const ScoreNode* nodes,
                                                 const ScoreNode& node) const {
    using enum ScoreOp;
    using enum Varies;
    NodeFacts facts;
    for_each_argument(node, [&](int operand) {
      const NodeFacts& other = facts_.of[operand];
      const bool agree = facts.varies == other.varies || min(facts.varies, other.varies) == never;
      facts.varies = max(max(facts.varies, other.varies), agree ? never : by_both);
      facts.cost += other.cost;
      facts.gathers = max(facts.gathers, other.gathers);
    });
    facts.is_linear = facts.varies == never;
    if (facts.varies != never) facts.cost += node.op == load ? 10 : instructions_of(node);
    facts.cost = difference_sign(nodes, node) != 0 ? 1 : min(facts.cost, kHugeCost);
    if (node.op == load) {
      facts.gathers += int{facts.varies >= by_both};
      return facts;
    }

    const NodeFacts& a = facts_.of[node.a];
    const NodeFacts& b = facts_.of[node.b];
    const NodeFacts& c = facts_.of[node.c];
    const bool sums = node.op == add || node.op == subtract;
    // A sum that has wrapped around is not linear once it is widened, so only a leaf may be.
    const bool widens = node.op == cast && nodes[node.a].op < cast;
    if (node.type != ScoreType::float32 && (sums || widens) && a.is_linear && b.is_linear) {
      const int sign = node.op == add ? 1 : widens ? 0 : -1;
      facts.query_step = a.query_step + sign * b.query_step;
      facts.key_step = a.key_step + sign * b.key_step;
      facts.is_linear = max(max(facts.query_step, -facts.query_step),
                            max(facts.key_step, -facts.key_step)) < kLongestStep;
      if (facts.key_step != 0 && facts.key_step == -facts.query_step) facts.varies = by_diagonal;
    }
    facts.is_proportional = node.op == multiply && ((a.is_proportional && b.varies == never) ||
                                                    (b.is_proportional && a.varies == never));
    if (node.op == tanh) facts.is_bounded = a.is_proportional;
    if (sums || node.op == multiply || node.op == subtract_product)
      facts.is_bounded = a.is_bounded && b.is_bounded && c.is_bounded;
    return facts;
  }

  PerNode<NodeFacts> facts_;
};

}  // namespace rapt
