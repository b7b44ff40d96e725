// Interprets a function of a score program. Each node is one pass over a column of vectors, one for
// each key, so the cost of deciding what to do is shared by a whole tile.
#pragma once

#include "cpu/kernels/exponential.hpp"
#include "cpu/tasks.hpp"

namespace rapt::cpu::RAPT_ISA {

/// What a function reads, for one vector of queries.
struct ScoreLeaves {
  const ScoreScalars& rule;
  Floats first_distance;  ///< From the first key.
  Floats captured[kMaxCaptured];
};

class ScoreInterpreter {
 public:
  /// `scores` is the vector of the first key, and the others follow `pitch` floats apart.
  ScoreInterpreter(float* scores, int pitch, int keys) : scores_{scores, pitch}, keys_(keys) {}

  /// Replaces the scores with the function's values. It computes the nodes up to `last`, and if it
  /// `keeps` them, leaves them all for `copy`.
  [[gnu::noinline]] void run(const ScoreFunction& function, int last, bool keeps,
                             const ScoreLeaves& leaves) {
    for (int index = 0; index <= last; ++index) {
      const ScoreNode node = function.nodes[index];
      const bool in_place = !keeps && index == last && !node.is_leaf();
      const Column to = nodes_[index] = in_place ? scores_ : Column{memory_[index], kLanes};
      if (node.op == ScoreOp::distance) {
        Floats key{};
        fill(to, [&](int) { return leaves.first_distance - std::exchange(key, key + 1.0F); });
      } else if (node.op == ScoreOp::input && !keeps) {
        nodes_[index] = scores_;
      } else if (node.op == ScoreOp::input) {
        fill(to, scores_);
      } else if (node.is_leaf()) {
        store(to.first, uniform_leaf(node, leaves));
        nodes_[index].pitch = 0;
      } else {
        with_operation<Floats, Math>(node.op, [&](auto operation) {
          fill(to, [=, a = nodes_[node.a], b = nodes_[node.b], c = nodes_[node.c]](int key) {
            return operation(a(key), b(key), c(key));
          });
        });
      }
    }
    if (nodes_[function.value].first != scores_.first) fill(scores_, nodes_[function.value]);
  }

  /// Copies out the values of a node that `run` has computed.
  void copy(int node, float* to, int pitch) const { fill({to, pitch}, nodes_[node]); }

 private:
  struct Math {
    static Floats abs(Floats x) { return RAPT_ISA::abs(x); }
    static Floats tanh(Floats x) { return RAPT_ISA::tanh(x); }
  };

  struct Column {
    float* first;
    i64 pitch;  ///< 0 if all keys have the same value.

    Floats operator()(int key) const { return load(first + key * pitch); }
  };

  static Floats uniform_leaf(ScoreNode node, const ScoreLeaves& leaves) {
    if (node.op == ScoreOp::captured) return leaves.captured[node.a];
    return splat(node.op == ScoreOp::scalar ? leaves.rule.scalars[node.a] : node.a);
  }

  [[gnu::always_inline]] void fill(Column to, auto value_of) const {
    const int keys = keys_;
#pragma GCC unroll 4
    for (int key = 0; key < keys; ++key) store(to.first + key * to.pitch, value_of(key));
  }

  Column scores_;
  int keys_;
  Column nodes_[ScoreFunction::kMaxNodes];
  /// The odd size keeps the nodes' columns in different sets of the cache.
  alignas(Floats) float memory_[ScoreFunction::kMaxNodes][(kTile + 1) * kLanes];
};

}  // namespace rapt::cpu::RAPT_ISA
