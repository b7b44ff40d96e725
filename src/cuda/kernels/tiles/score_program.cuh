// Runs a score program on a GPU. Its nodes are constants, so each becomes an instruction or two.
// The compiler drops those whose results are not used, and shares those of one row or one column
// among a fragment's scores.
#pragma once

#include "cuda/kernels/params.hpp"
#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda {

// runtime/compiler.cpp defines `RAPT_SCORE_NODES` from the id in the kernel's configuration.
#define RAPT_NODE(op, type, ...) {ScoreOp{op}, ScoreType{type}, __VA_ARGS__},
inline constexpr ScoreNode kScoreNodes[] = {RAPT_SCORE_NODES(RAPT_NODE){}};
#undef RAPT_NODE

/// Which score a function is applied to.
struct ScorePlace {
  int sequence;
  int head;
  int query;
  int key;
  float distance;
};

/// Whether the program takes so many instructions for each score that a copy of it for each of a
/// fragment's registers would take the compiler many seconds. The weights are rough.
inline constexpr bool kProgramIsLong = [] {
  using enum ScoreOp;
  int instructions = 0;
  for (const ScoreNode& node : kScoreNodes) {
    if ((node.axes & kVariesByKey) == 0) continue;
    const bool divides = node.op == divide || node.op == fmod;
    const bool is_plain = node.op == exp || node.op == exp2 || node.op == tanh || node.op == log;
    if (node.type != ScoreType::int32 && (divides || (node.op >= sqrt && !is_plain))) return true;
    instructions += divides || is_plain ? 15 : 1;
  }
  return instructions > 60;
}();

/// Applies `function(i, score, on_factor)` to each score, as `HeadProgram::run` takes them, and
/// passes on `on_factor(i, factor, element)` if `kHasFactor`. A long program runs in a real loop,
/// over a copy of the fragment in local memory.
template <bool kHasFactor, int kCount, class Function, class OnFactor>
RAPT_INLINE void map_scores(float (&scores)[kCount], Function function, OnFactor on_factor) {
  if constexpr (kProgramIsLong) {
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
    evaluate<kFunction.first, kLast>(params, input, place, values);
    if constexpr (kFactor != ScoreNode::kNone) {
      on_factor(values[kFactor].real,
                kElement == ScoreNode::kNone ? 0 : values[or_first(kElement)].narrow);
    }
    return values[kValue].real;
  }

 private:
  template <ScoreProgram>
  friend class MaskFunction;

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

  static constexpr int or_first(u8 node) { return node == ScoreNode::kNone ? 0 : node; }

  static constexpr u32 kCaptures = [] {
    u32 bits = 0;
    for (int i = 0; i < kMaxCaptured; ++i) {
      bits |= u32{kProgram.before_bias.captures(i) || kProgram.after_bias.captures(i)} << i;
    }
    return bits;
  }();

  /// Halves the range, since the compiler limits the depth of templates.
  template <int kFirst, int kLast>
  RAPT_INLINE void evaluate(const ScoreParams& params, float input, const ScorePlace& place,
                            Value* values) const {
    if constexpr (kFirst < kLast) {
      evaluate<kFirst, (kFirst + kLast) / 2>(params, input, place, values);
      evaluate<(kFirst + kLast) / 2 + 1, kLast>(params, input, place, values);
    } else {
      constexpr ScoreNode kNode = kScoreNodes[kFirst];
      compute<kNode>(values[kFirst].template as<kNode.type>(), params, input, place, values);
    }
  }

  template <ScoreNode kNode, class T>
  RAPT_INLINE void compute(T& result, const ScoreParams& params, float input,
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
      result = element_of<Scalar{kC}, T>(params.tables[kB], values[kA].narrow);
    if constexpr (kOp >= ScoreOp::add) {
      constexpr ScoreType kType = kNode.type;
      result = operate<kOp>(values[kA].template as<kType>(), values[kB].template as<kType>(),
                            values[kC].template as<kType>());
    }
  }

  /// Plain loads, so that the compiler can join equal ones.
  template <Scalar kType, class T>
  static RAPT_INLINE T element_of(const void* table, int offset) {
    __builtin_assume(__isGlobal(table));
    if constexpr (kType == Scalar::boolean) {
      return static_cast<const u8*>(table)[offset] != 0;
    } else if constexpr (bytes_of(kType) == 2) {
      return ptx::unpack<kType>(static_cast<const u16*>(table)[offset], 0);
    } else {
      return static_cast<const T*>(table)[offset];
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
