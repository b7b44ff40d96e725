// Interprets a function of a score program. Each node is one pass over a column of vectors, one for
// each key, so the cost of deciding what to do is shared by many scores. A node that does not vary
// with the key has a single vector.
#pragma once

#include "cpu/kernels/elements.hpp"
#include "cpu/kernels/exponential.hpp"
#include "cpu/tasks.hpp"
#include "rules/floats.hpp"

namespace rapt::cpu::RAPT_ISA {

/// What a function reads, for one vector of queries.
struct ScoreLeaves {
  const Operands& operands;
  const Sequence& sequence;
  Ints heads;
  Ints queries;
  Floats captured[kMaxCaptured];
  const int* chosen = nullptr;  ///< If set, keys count the slots of this list.
};

class ScoreInterpreter {
 public:
  /// It will compute the nodes from `first` to `last`.
  ScoreInterpreter(const ScoreNode* nodes, int first, int last)
      : nodes_(nodes),
        first_(first),
        last_(last),
        most_keys_(min(kVectors / (last - first + 1) / 2, kTile)) {}

  /// How many keys one `run` can take.
  [[nodiscard]] int most_keys() const { return most_keys_; }

  /// `scores` has a vector for each of the keys. If `in_place`, the last node may overwrite them.
  [[gnu::noinline, gnu::flatten]] void run(Matrix scores, Range keys, const ScoreLeaves& leaves,
                                           bool in_place) {
    keys_ = keys;
    int used = 0;
    for (int index = first_; index <= last_; ++index) {
      const ScoreNode node = nodes_[index];
      const bool by_key = (node.axes & kVariesByKey) != 0;
      const int pitch = node.type == ScoreType::int64 ? 2 * kLanes : kLanes;
      columns_[index] = {memory_[used], by_key ? pitch : 0};
      used += (by_key ? most_keys_ : 1) * pitch / kLanes;
      if (node.op == ScoreOp::input || (in_place && by_key && index == last_))
        columns_[index] = scores;
      if (node.op == ScoreOp::input) continue;
      with_type(node.type, [&]<class T> { compute<T>(node, columns_[index], leaves); });
    }
  }

  /// The vectors of a node that `run` has computed.
  [[nodiscard]] Matrix values(int node) const { return columns_[node]; }

  /// Copies out the bits of a float32 or int32 node that `run` has computed.
  void copy(int node, Matrix to) const {
    const Matrix from = columns_[node];
    if (from[0] != to[0]) fill(to, [=](int key) { return load(from[key]); });
  }

 private:
  static constexpr int kVectors = 2048;

  template <class T>
  struct Lanes {
    T lane[kLanes];
  };

  static void with_type(ScoreType type, auto use) {
    if (type == ScoreType::int32) use.template operator()<int>();
    if (type == ScoreType::int64) use.template operator()<i64>();
    if (type == ScoreType::float32) use.template operator()<float>();
  }

  /// Writes `vector_of(key)` for each key, counted from the first.
  void fill(Matrix to, auto vector_of) const {
    const int keys = to.pitch == 0 ? 1 : keys_.size();
#pragma GCC unroll 4
    for (int key = 0; key < keys; ++key) write(to[key], vector_of(key));
  }

  /// Writes `function(a, b, c)` of each lane of the node's operands.
  template <class T, class Operand = T>
  void map(Matrix to, ScoreNode node, auto function) const {
    fill(to, [=, a = columns_[node.a], b = columns_[node.b], c = columns_[node.c]](int key) {
      Lanes<T> result;
#pragma GCC unroll 1
      for (int i = 0; i < kLanes; ++i) {
        const auto at = [&](Matrix from) {
          return read<Operand>(reinterpret_cast<const Operand*>(from[key]) + i);
        };
        result.lane[i] = function(at(a), at(b), at(c));
      }
      return result;
    });
  }

  template <class T>
  void compute(ScoreNode node, Matrix to, const ScoreLeaves& leaves) const {
    if (node.op < ScoreOp::cast) return leaf<T>(node, to, leaves);
    if (node.op == ScoreOp::load) return gather<T>(node, to, leaves.operands.tables[node.b]);
    if (node.op == ScoreOp::cast) {
      return with_type(nodes_[node.a].type, [&]<class From> {
        map<T, From>(to, node, [](From a, From /*b*/, From /*c*/) { return static_cast<T>(a); });
      });
    }
    if (node.op == ScoreOp::tanh)
      return fill(to, [a = columns_[node.a]](int key) { return tanh(load(a[key])); });
    with_operation(node.op, [&]<ScoreOp kOp> {
      constexpr bool kForFloats = kOp < ScoreOp::index || kOp >= ScoreOp::subtract_product;
      if constexpr (std::is_same_v<T, float> ? kForFloats : kOp < ScoreOp::subtract_product) {
        map<T>(to, node, [](T a, T b, T c) { return operate<kOp>(a, b, c); });
      }
    });
  }

  template <class T>
  void leaf(ScoreNode node, Matrix to, const ScoreLeaves& leaves) const {
    const auto uniform = [&](auto value) {
      Lanes<decltype(value)> lanes;
      for (auto& lane : lanes.lane) lane = value;
      write(to[0], lanes);
    };
    const int first_key = keys_.begin;
    if (leaves.chosen != nullptr) {
      const int* const keys = leaves.chosen + first_key;
      const i64 position = leaves.sequence.offset + leaves.queries[0];
      if (node.op == ScoreOp::key) return fill(to, [=](int key) { return Ints{} + keys[key]; });
      if (node.op == ScoreOp::distance) {
        return fill(to, [=](int key) { return splat(static_cast<float>(position - keys[key])); });
      }
    }
    if (node.op == ScoreOp::distance) {
      const auto corner =
          static_cast<float>(leaves.sequence.offset + leaves.queries[0] - first_key);
      const Floats first =
          __builtin_convertvector(leaves.queries - leaves.queries[0], Floats) + corner;
      Floats key{};
      fill(to, [&](int /*key*/) { return first - std::exchange(key, key + 1.0F); });
    }
    if (node.op == ScoreOp::key) fill(to, [=](int key) { return Ints{} + (first_key + key); });
    if (node.op == ScoreOp::sequence) uniform(leaves.sequence.index);
    if (node.op == ScoreOp::head) write(to[0], leaves.heads);
    if (node.op == ScoreOp::query) write(to[0], leaves.queries);
    if (node.op == ScoreOp::constant) uniform(static_cast<T>(node.a));
    if (node.op == ScoreOp::bad) uniform(kBadScore);
    if (node.op == ScoreOp::scalar) uniform(leaves.operands.scalars.at<T>(node.a));
    if (node.op == ScoreOp::captured) write(to[0], leaves.captured[node.a]);
  }

  template <class T>
  void gather(ScoreNode node, Matrix to, const void* data) const {
    const auto each = [&](auto element) {
      map<T, int>(
          to, {.a = node.a, .b = node.a, .c = node.a},
          [=](int offset, int /*b*/, int /*c*/) { return static_cast<T>(element(offset)); });
    };
    const auto type = static_cast<Scalar>(node.c);
    if (type == Scalar::boolean)
      return each([=](int at) { return static_cast<const u8*>(data)[at] != 0; });
    if (bytes_of(type) > 2) return each([=](int at) { return static_cast<const T*>(data)[at]; });
    const Strided table{.data = const_cast<void*>(data), .type = type};
    each([=](int at) { return element_of(table, at); });
  }

  const ScoreNode* nodes_;
  int first_;
  int last_;
  int most_keys_;
  Range keys_;
  Matrix columns_[ScoreNode::kNone];  ///< A pitch of 0 repeats one vector.
  alignas(Floats) float memory_[kVectors][kLanes];
};

}  // namespace rapt::cpu::RAPT_ISA
