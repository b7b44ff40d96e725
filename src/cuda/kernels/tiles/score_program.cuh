// Runs a score program on a GPU. Its nodes are constants, so each becomes an instruction or two.
// The compiler drops those whose results are not used. fragment_program.cuh arranges them for a
// whole fragment.
#pragma once

#include "cuda/kernels/params.hpp"
#include "cuda/kernels/tiles/fragment.cuh"
#include "cuda/kernels/tiles/tanh.cuh"
#include "rules/score_facts.hpp"

namespace rapt::cuda {

// runtime/compiler.cpp defines `RAPT_SCORE_NODES` from the id in the kernel's configuration.
#define RAPT_NODE(op, type, ...) {ScoreOp{op}, ScoreType{type}, __VA_ARGS__},
inline constexpr ScoreNode kScoreNodes[] = {RAPT_SCORE_NODES(RAPT_NODE){}};
#undef RAPT_NODE
inline constexpr int kNodeCount = sizeof kScoreNodes / sizeof(ScoreNode) - 1;
inline constexpr ScoreAnalysis kFacts(kScoreNodes, kNodeCount);

/// Which score a function is applied to.
struct ScorePlace {
  int sequence;
  int head;
  int query;
  int key;
  float distance;
};

/// Whether it takes too many instructions to have a copy for each of a fragment's registers.
inline constexpr bool kProgramIsLong = [] {
  int instructions = 0;
  for (const ScoreNode& node : kScoreNodes)
    instructions += (node.axes & kVariesByKey) != 0 ? instructions_of(node) : 0;
  return instructions > kMostInstructions;
}();

/// Whether it is `maximum(index(a, size), 0)` in int32, as `Graph::load` writes it.
constexpr bool makes_index_safe(const ScoreNode& node) {
  return node.op == ScoreOp::maximum && node.type == ScoreType::int32 &&
         kScoreNodes[node.a].op == ScoreOp::index;
}

/// Applies `function(i, score, on_factor)` to each score, as `HeadProgram::run` takes them, and
/// passes on `on_factor(i, factor, element)` if `kHasFactor`. A long program runs in a real loop,
/// over a copy of the fragment in local memory.
template <bool kHasFactor, bool kIsLong = kProgramIsLong, int kCount, class Function,
          class OnFactor>
RAPT_INLINE void map_scores(float (&scores)[kCount], Function function, OnFactor on_factor) {
  if constexpr (kIsLong) {
    float values[kCount];
    float factors[kCount];
    int elements[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = scores[i];
#pragma unroll 1
    for (int i = 0; i < kCount; ++i) {
      values[i] = function(i, values[i], [&](float factor, int element) {
        factors[i] = factor;
        elements[i] = element;
      });
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = values[i];
      if constexpr (kHasFactor) on_factor(i, factors[i], elements[i]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] =
          function(i, scores[i], [&](float factor, int element) { on_factor(i, factor, element); });
    }
  }
}

template <int... kEach>
struct Indices {
  template <int... kMore>
  constexpr Indices<kEach..., kMore...> operator+(Indices<kMore...>) const {
    return {};
  }
};

/// Those from `kFirst` to `kLast` that `kWanted` accepts. It halves the range, since the compiler
/// limits the depth of templates.
template <int kFirst, int kLast, auto kWanted>
constexpr auto indices_in() {
  if constexpr (kFirst < kLast) {
    constexpr int kMiddle = (kFirst + kLast) / 2;
    return indices_in<kFirst, kMiddle, kWanted>() + indices_in<kMiddle + 1, kLast, kWanted>();
  } else if constexpr (kFirst == kLast && kWanted(kFirst)) {
    return Indices<kFirst>{};
  } else {
    return Indices<>{};
  }
}

template <int... kEach, class Visit>
RAPT_INLINE void for_each_of(Indices<kEach...> /*indices*/, const Visit& visit) {
  (visit.template operator()<kEach>(), ...);
}

constexpr bool is_any(int /*index*/) { return true; }

/// Calls `visit.operator()<i>()` for each. NVRTC inlines all calls before it simplifies any, so one
/// that does nothing still takes its time: leave those out with `kWanted`.
template <int kFirst, int kLast, auto kWanted = is_any, class Visit>
RAPT_INLINE void for_each_node(const Visit& visit) {
  for_each_of(decltype(indices_in<kFirst, kLast, kWanted>()){}, visit);
}

/// An index that may count from the end. The result is under `size` only if it is in range.
RAPT_INLINE u32 wrapped_index(u32 index, u32 size) { return ptx::min_u32(index, index + size); }

/// A table is read by plain loads, so that the compiler can join equal ones.
template <Scalar kType>
RAPT_INLINE const auto* table_of(const void* table) {
  __builtin_assume(__isGlobal(table));
  if constexpr (kType == Scalar::boolean) return static_cast<const u8*>(table);
  if constexpr (kType == Scalar::int32) return static_cast<const int*>(table);
  if constexpr (kType == Scalar::int64) return static_cast<const i64*>(table);
  if constexpr (kType == Scalar::float32) return static_cast<const float*>(table);
  if constexpr (bytes_of(kType) == 2) return static_cast<const u16*>(table);
}

template <Scalar kType>
RAPT_INLINE auto value_of(auto element) {
  if constexpr (kType == Scalar::boolean) {
    return int{element != 0};
  } else if constexpr (bytes_of(kType) == 2) {
    return ptx::unpack<kType>(element, 0);
  } else {
    return element;
  }
}

/// A program for the scores of one sequence and head.
template <ScoreProgram kProgram>
class HeadProgram {
 public:
  RAPT_INLINE void load(const ScoreParams& params, BatchIndex batch, int head) {
#pragma unroll
    for (int i = 0; i < kMaxCaptured; ++i) {
      if (!(kCaptures >> i & 1)) continue;
      const Strided& tensor = params.captured[i];
      captured_[i] = load_float(tensor, tensor.offset(batch, head), tensor.type);
    }
  }

  /// The result of `kFunction`. Unless `kFactor` is `kNoNode`, it calls `on_factor` with that node,
  /// and with the node `kElement` or else 0.
  template <ScoreFunction kFunction, u8 kFactor = ScoreNode::kNone, u8 kElement = ScoreNode::kNone,
            class OnFactor = int>
  [[nodiscard]] RAPT_INLINE float run(const ScoreParams& params, float input,
                                      const ScorePlace& place, OnFactor on_factor = 0) const {
    constexpr int kValue = kFunction.value;
    constexpr int kLast = max(kValue, max(or_first(kFactor), or_first(kElement)));
    Value values[kLast + 1];
    compute_all<kFunction.first, kLast>(params, input, place, values);
    if constexpr (kFactor != ScoreNode::kNone) {
      on_factor(values[kFactor].real,
                kElement == ScoreNode::kNone ? 0 : values[or_first(kElement)].narrow);
    }
    return values[kValue].real;
  }

  /// A node uses the member of its type.
  struct Value {
    float real;
    int narrow;
    i64 wide;

    template <ScoreType kType>
    RAPT_INLINE auto& as() {
      if constexpr (kType == ScoreType::float32) {
        return real;
      } else if constexpr (kType == ScoreType::int32) {
        return narrow;
      } else {
        return wide;
      }
    }
  };

  /// Sets `values[kIndex]`, from the values of its operands.
  template <int kIndex>
  RAPT_INLINE void compute(const ScoreParams& params, float input, const ScorePlace& place,
                           Value* values) const {
    constexpr ScoreNode kNode = kScoreNodes[kIndex];
    if constexpr (kNode.op == ScoreOp::tanh) {
      values[kIndex].real = any_tanh(values[kNode.a].real);
    } else if constexpr (makes_index_safe(kNode)) {
      // Any element serves for a bad index.
      constexpr ScoreNode kCheck = kScoreNodes[kNode.a];
      const u32 size = values[kCheck.b].narrow;
      values[kIndex].narrow = min(wrapped_index(values[kCheck.a].narrow, size), size - 1);
    } else if constexpr (kNode.op == ScoreOp::multiply && kNode.type == ScoreType::float32 &&
                         kFacts[kIndex].varies < Varies::by_both) {
      // Many scores share such a product, so their FMAs are better spent on the scale. All kernels
      // round it, since backward has to find the scores that forward did.
      values[kIndex].real = __fmul_rn(values[kNode.a].real, values[kNode.b].real);
    } else if constexpr (kNode.op == ScoreOp::subtract_product &&
                         max(kFacts[kNode.b].varies, kFacts[kNode.c].varies) < Varies::by_both &&
                         min(kFacts[kNode.b].varies, kFacts[kNode.c].varies) == Varies::never) {
      values[kIndex].real =
          values[kNode.a].real - __fmul_rn(values[kNode.b].real, values[kNode.c].real);
    } else {
      evaluate<kNode>(values[kIndex].template as<kNode.type>(), params, input, place, values);
    }
  }

  template <int kFirst, int kLast>
  RAPT_INLINE void compute_all(const ScoreParams& params, float input, const ScorePlace& place,
                               Value* values) const {
    for_each_node<kFirst, kLast>([&]<int kIndex>() __attribute__((always_inline)) {
      compute<kIndex>(params, input, place, values);
    });
  }

 private:
  static constexpr int or_first(u8 node) { return node == ScoreNode::kNone ? 0 : node; }

  static constexpr u32 kCaptures = [] {
    u32 bits = 0;
    for (int i = 0; i < kMaxCaptured; ++i) {
      bits |= u32{kProgram.before_bias.captures(i) || kProgram.after_bias.captures(i)} << i;
    }
    return bits;
  }();

  template <ScoreNode kNode, class T>
  RAPT_INLINE void evaluate(T& result, const ScoreParams& params, float input,
                            const ScorePlace& place, Value* values) const {
    constexpr ScoreOp kOp = kNode.op;
    constexpr int kA = kNode.a;
    constexpr int kB = kNode.b;
    constexpr int kC = kNode.c;
    if constexpr (kOp == ScoreOp::input) result = input;
    if constexpr (kOp == ScoreOp::distance) result = place.distance;
    if constexpr (kOp == ScoreOp::sequence) result = place.sequence;
    if constexpr (kOp == ScoreOp::head) result = place.head;
    if constexpr (kOp == ScoreOp::query) result = place.query;
    if constexpr (kOp == ScoreOp::key) result = place.key;
    if constexpr (kOp == ScoreOp::constant) result = kA;
    if constexpr (kOp == ScoreOp::bad) result = __uint_as_float(kBadScore);
    if constexpr (kOp == ScoreOp::scalar) result = params.rule.at<T>(kA);
    if constexpr (kOp == ScoreOp::captured) result = captured_[kA];
    if constexpr (kOp == ScoreOp::cast) {
      constexpr ScoreType kFrom = kScoreNodes[kA].type;
      result = static_cast<T>(values[kA].template as<kFrom>());
    }
    if constexpr (kOp == ScoreOp::load)
      result = value_of<Scalar{kC}>(table_of<Scalar{kC}>(params.tables[kB])[values[kA].narrow]);
    if constexpr (kOp >= ScoreOp::add) {
      constexpr ScoreType kType = kNode.type;
      result = operate<kOp>(values[kA].template as<kType>(), values[kB].template as<kType>(),
                            values[kC].template as<kType>());
    }
  }

  float captured_[kMaxCaptured] = {};
};

/// Sets the status word if a score that is `kBadScore` is also visible. `place_of(i)` is the
/// `ScorePlace` of register `i`.
template <MaskKind kMask, int kCount, class PlaceOf>
RAPT_INLINE void report_faults(const ScoreParams& params, const Sequence& sequence,
                               const float (&scores)[kCount], PlaceOf place_of) {
#pragma unroll
  for (int first = 0; first < kCount; first += 32) {
    u32 bad = 0;
#pragma unroll
    for (int i = first; i < min(first + 32, kCount); ++i)
      bad |= u32{__float_as_uint(scores[i]) == kBadScore} << i % 32;
      // The whole warp loops together, since it must not diverge while a wgmma is in flight.
#pragma unroll 1
    for (; ptx::any(bad != 0); bad &= bad - 1) {
      const ScorePlace at = place_of(first + max(__ffs(bad) - 1, 0));
      bool visible = bad != 0 && at.query < sequence.q_rows &&
                     sequence.keys_of_all({at.query, at.query + 1}).contains(at.key);
      if constexpr (kMask != kNoMask)
        visible &= shows(params.mask_as<kMask>(), sequence.batch, at.head, at.query, at.key);
      ptx::st_global_if(visible && params.status != nullptr,
                        reinterpret_cast<float*>(params.status), __int_as_float(1));
    }
  }
}

}  // namespace rapt::cuda
