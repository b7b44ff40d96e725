// A mask function on a GPU: its value at a score, the summaries of its nodes, and the verdict of
// interval arithmetic on them.
#pragma once

#include "cuda/kernels/block_mask/config.hpp"
#include "cuda/kernels/tiles/score_program.cuh"

namespace rapt::cuda {

/// The function, for one matrix of the mask. Without one, every score is shown.
template <ScoreProgram kProgram>
class MaskFunction {
 public:
  static constexpr bool kExists = !kProgram.is_identity();

  RAPT_INLINE MaskFunction(const BlockMaskParams& params, u32 matrix)
      : params_(params.function),
        sequence_(static_cast<int>(matrix / params.builder.shape().heads)),
        head_(static_cast<int>(matrix % params.builder.shape().heads)) {}

  [[nodiscard]] RAPT_INLINE int sequence() const { return sequence_; }
  [[nodiscard]] RAPT_INLINE int head() const { return head_; }

  /// A `MaskOutcome`.
  [[nodiscard]] RAPT_INLINE int at(int query, int key) const {
    if constexpr (kExists) {
      Value values[kResult + 1];
      evaluate(query, key, values);
      return values[kResult].narrow;
    } else {
      return kShown;
    }
  }

  /// A whole warp writes the summary of up to 64 positions.
  template <MaskSide kOwnSide>
  RAPT_INLINE void summarise(Range positions, Interval* summary) const {
    Value values[2][kResult + 1];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = min(positions.begin + half * 32 + ptx::lane(), positions.end - 1);
      evaluate(kOwnSide == kQuerySide ? own : 0, kOwnSide == kKeySide ? own : 0, values[half]);
    }
    for_each_node<0, kResult>([&]<int kIndex>() {
      constexpr ScoreNode kNode = kScoreNodes[kIndex];
      constexpr int kSlot = kSlots.of_node[kIndex];
      if constexpr (kSlot != ScoreNode::kNone && side_of(kNode) == kOwnSide) {
        constexpr ScoreType kType = kNode.type;
        const auto point = [](Value value) {
          return Interval::of(kType, static_cast<double>(value.template as<kType>()));
        };
        Interval all = point(values[0][kIndex]).join(point(values[1][kIndex]));
#pragma unroll
        for (int lanes = 1; lanes < ptx::kWarpThreads; lanes *= 2)
          all = all.join({ptx::shfl_xor(all.low, lanes), ptx::shfl_xor(all.high, lanes)});
        if (ptx::lane() == 0) summary[kSlot] = all;
      }
    });
  }

  /// On all the scores between the positions of two summaries.
  static RAPT_INLINE MaskOutcome verdict(const Interval* of_queries, const Interval* of_keys) {
    if constexpr (kExists) {
      Interval bounds[kResult + 1];
      for_each_node<0, kResult>([&]<int kIndex>() {
        constexpr ScoreNode kNode = kScoreNodes[kIndex];
        constexpr int kSlot = kSlots.of_node[kIndex];
        if constexpr (varies_by_both(kNode)) {
          bounds[kIndex] = bounds_of<kNode.op>(kNode, bounds);
        } else if constexpr (kSlot != ScoreNode::kNone) {
          constexpr bool kOfKeys = side_of(kNode) == kKeySide;
          bounds[kIndex] = (kOfKeys ? of_keys : of_queries)[kSlot];
        }
      });
      return outcome_of(bounds[kResult]);
    } else {
      return kShown;
    }
  }

 private:
  using Value = typename HeadProgram<kProgram>::Value;

  static constexpr int kResult = kExists ? kProgram.after_bias.value : 0;
  static constexpr SummarySlots kSlots{kScoreNodes, kExists ? kResult : -1};

  RAPT_INLINE void evaluate(int query, int key, Value* values) const {
    HeadProgram<kProgram>{}.template compute_all<0, kResult>(
        params_, 0, {sequence_, head_, query, key}, values);
  }

  const ScoreParams& params_;
  int sequence_;
  int head_;
};

}  // namespace rapt::cuda
