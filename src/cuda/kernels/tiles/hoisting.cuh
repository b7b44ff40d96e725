// Decides, at compile time, which nodes of a score program leave the loop over a fragment's scores.
#pragma once

#include "cuda/kernels/tiles/score_program.cuh"

namespace rapt::cuda {

/// The nodes whose values `HeadProgram::compute` reads.
template <class Visit>
constexpr void for_each_read(const ScoreNode& node, Visit visit) {
  for_each_argument(makes_index_safe(node) ? kScoreNodes[node.a] : node, visit);
}

/// Where each node of a program is computed, for a fragment: see fragment_program.cuh.
struct Hoisting {
  static constexpr int kNoSlot = -1;

  struct Node {
    int slot = kNoSlot;     ///< It is computed ahead of the scores, and held here.
    bool is_fault = false;  ///< It is negative if an index is bad, or a divisor 0.
    u8 feeds = 0;           ///< A bit for each `Varies` whose nodes need it ahead of the scores.
  };

  static constexpr u8 bit_of(Varies varies) { return 1 << static_cast<int>(varies); }

  /// `own` is what the fragment's rows are.
  constexpr Hoisting(const ScoreProgram& program, Varies own) : value(program.after_bias.value) {
    if (program.is_identity()) return;
    if (program.can_fault) find_faults();
    PerNode<bool> each;  // Needed for each score.
    const auto need = [&](int node) {
      if (node != ScoreNode::kNone) each.of[node] = true;
    };
    need(value);
    need(program.before_bias.value);
    need(program.before_bias.by_score);
    need(program.after_bias.by_score);
    for (int i = 0; i < program.lookup_count; ++i) {
      need(program.lookups[i].slot);
      need(program.lookups[i].factor);
    }
    int instructions = 0;
    for (int i = kNodeCount - 1; i >= 0; --i) {
      const ScoreNode& node = kScoreNodes[i];
      const Varies varies = kFacts[i].varies;
      const bool is_separable = varies < Varies::by_both;
      // Another lane's value takes a shuffle, which is worth about two instructions.
      const bool is_own = varies == Varies::never || varies == own;
      const bool pays = is_separable && node.op >= ScoreOp::cast && (is_own || kFacts[i].cost > 2);
      Node& plan = nodes.of[i];
      // What never varies is computed once, even for terms that change with each tile of columns.
      const bool serves_columns = varies == Varies::never && node.op >= ScoreOp::cast &&
                                  (plan.feeds & ~bit_of(Varies::never) & ~bit_of(own)) != 0;
      if ((each.of[i] && pays) || serves_columns) {
        plan.slot = slots++;
        if (varies == Varies::never) plan.feeds = 0;
      } else if (each.of[i] || (plan.is_fault && !is_separable)) {
        for_each_read(node, need);
        instructions += is_separable ? 0 : instructions_of(node);
      }
      if (plan.slot != kNoSlot || (plan.is_fault && is_separable)) plan.feeds |= bit_of(varies);
      for_each_read(node, [&](int operand) { nodes.of[operand].feeds |= plan.feeds; });
      feeds |= plan.feeds;
      branches |= plan.feeds != 0 && instructions_of(node) > kMostInstructions;
    }
    is_long = instructions > kMostInstructions;
  }

  [[nodiscard]] constexpr bool is_held(int node) const { return nodes.of[node].slot != kNoSlot; }

  PerNode<Node> nodes;
  int slots = 0;
  u8 feeds = 0;
  u8 value;  ///< Of the function after the biases, but not yet made bad by any `condition`.
  /// The float that is not 0 if some node that `is_fault` says so.
  u8 condition = ScoreNode::kNone;
  bool branches = false;  ///< What is computed ahead does.
  bool is_long = false;   ///< What is left for each score: see `kProgramIsLong`.

 private:
  /// The function ends with `select(cast(less(fault, 0)), bad, value)`, and its fault is an OR.
  constexpr void find_faults() {
    const ScoreNode& last = kScoreNodes[value];
    if (kFacts[last.a].varies == Varies::by_score) return;
    condition = last.a;
    value = last.c;
    nodes.of[kScoreNodes[kScoreNodes[condition].a].a].is_fault = true;
    for (int i = condition; i >= 0; --i) {
      if (!nodes.of[i].is_fault || kScoreNodes[i].op != ScoreOp::bit_or) continue;
      nodes.of[i].is_fault = false;
      nodes.of[kScoreNodes[i].a].is_fault = nodes.of[kScoreNodes[i].b].is_fault = true;
    }
  }
};

}  // namespace rapt::cuda
