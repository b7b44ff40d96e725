// Runs a score program on a GPU. The program is a constant, so each node becomes an instruction or
// two, and the compiler drops those whose results are not used.
#pragma once

#include "cuda/kernels/params.hpp"
#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda {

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

  /// The result of `kFunction`. Unless `kFactor` is `kNoNode`, `on_factor` is given that node.
  template <ScoreFunction kFunction, u8 kFactor = ScoreFunction::kNoNode, class OnFactor = int>
  [[nodiscard]] RAPT_INLINE float run(const ScoreScalars& rule, float input, float distance,
                                      OnFactor on_factor = 0) const {
    float values[ScoreFunction::kMaxNodes];
    constexpr int kLast = kFactor == ScoreFunction::kNoNode ? 0 : kFactor;
    evaluate<kFunction, max<int>(kFunction.value, kLast)>(rule, input, distance, values);
    if constexpr (kFactor != ScoreFunction::kNoNode) on_factor(values[kFactor]);
    constexpr int kValue = kFunction.value;
    return values[kValue];
  }

 private:
  struct Math {
    static RAPT_INLINE float abs(float x) { return fabsf(x); }
    static RAPT_INLINE float tanh(float x) { return tanhf(x); }
  };

  static constexpr u32 kCaptures = [] {
    u32 bits = 0;
    for (int i = 0; i < kMaxCaptured; ++i) {
      bits |= u32{kProgram.before_bias.captures(i) || kProgram.after_bias.captures(i)} << i;
    }
    return bits;
  }();

  template <ScoreFunction kFunction, int kIndex>
  RAPT_INLINE void evaluate(const ScoreScalars& rule, float input, float distance,
                            float (&values)[ScoreFunction::kMaxNodes]) const {
    if constexpr (kIndex > 0) evaluate<kFunction, kIndex - 1>(rule, input, distance, values);
    constexpr ScoreNode kNode = kFunction.nodes[kIndex];
    if constexpr (kNode.op == ScoreOp::input) values[kIndex] = input;
    if constexpr (kNode.op == ScoreOp::distance) values[kIndex] = distance;
    if constexpr (kNode.op == ScoreOp::constant) values[kIndex] = kNode.a;
    if constexpr (kNode.op == ScoreOp::scalar) values[kIndex] = rule.scalars[kNode.a];
    if constexpr (kNode.op == ScoreOp::captured) values[kIndex] = captured_[kNode.a];
    if constexpr (!kNode.is_leaf()) {
      const float a = values[kNode.a];
      const float b = values[kNode.b];
      const float c = values[kNode.c];
      values[kIndex] =
          with_operation<float, Math>(kNode.op, [=](auto operation) { return operation(a, b, c); });
    }
  }

  float captured_[kMaxCaptured] = {};
};

}  // namespace rapt::cuda
