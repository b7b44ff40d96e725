// Adds a warp's fragment of dS to the gradients of the tables that a score function reads.
//
// An atomic add for each score would take many times as long as the GEMMs. So the warp first sums
// the scores that read the same element, in the way that the structure of the index allows: the
// whole fragment, or its rows, columns or diagonals. Any other index is summed in shared memory, if
// its values in this fragment are close together. These sums have a fixed order, and only they go
// to global memory: see rules/scatter_sum.hpp. Nothing is kept from one fragment to the next.
#pragma once

#include "cuda/kernels/tiles/fragment_sums.cuh"
#include "cuda/kernels/tiles/scores.cuh"
#include "cuda/kernels/tiles/slot_sums.cuh"

namespace rapt::cuda {

/// Where a fragment starts.
struct FragmentCorner {
  int sequence;
  int head;
  int row;
  int column;
};

/// Of lookup `kWhich`, for the fragment of a `ScoreRules` with the same arguments.
template <ScoreOptions kOptions, int kColumns, bool kTransposed, int kWhich>
class LookupGradient {
 public:
  static constexpr int kCount = kColumns / 2;

  RAPT_INLINE LookupGradient(const ScoreParams& params, const ScatterSum& sum,
                             const FragmentCorner& corner)
      : params_(params), target_(sum.copy(blockIdx.x)), corner_(corner) {}

  /// `terms` are 0 at masked scores. If `kLackFactor`, they are only dS, and the lookup's factor is
  /// common. `slots` and `memory()`, which gives `LookupSums::kWarpBytes` of shared memory, are
  /// used only if the lookup is scattered.
  template <bool kLackFactor, class Memory>
  RAPT_INLINE void add(const float (&terms)[kCount], const int (&slots)[kCount],
                       Memory memory) const {
    constexpr Varies kIndex = kFacts[kLookup.element].varies;
    const int lane = ptx::lane_here();
    const auto with_factor = [&](float sum, int row, int column) {
      if constexpr (kLackFactor) return times(sum, node_at<kLookup.factor>(row, column));
      return sum;
    };
    const auto add_at = [&](int row, int column, float sum) {
      target_.add(node_at<kLookup.element>(row, column), with_factor(sum, row, column), Add{});
    };
    const auto add_to_row = [&](int row, float sum) { add_at(row, 0, sum); };
    const auto add_to_column = [&](int column, float sum) { add_at(0, column, sum); };

    if constexpr (kLookup.is_scattered()) {
      scatter(terms, slots, lane, memory, [&](float sum) { return with_factor(sum, 0, 0); });
    } else if constexpr (kIndex == Varies::never) {
      sum_whole(terms, lane, add_to_row);
    } else if constexpr (kIndex == Varies::by_diagonal) {
      const bool factors_differ = kLackFactor && kFacts[kLookup.factor].varies == kIndex;
      if (!factors_differ && reads_one_element(lane)) {
        sum_whole(terms, lane, add_to_row);
      } else {
        sum_diagonals(terms, lane, add_to_column);
      }
    } else if constexpr ((kIndex == Varies::by_key) == kTransposed) {
      sum_rows(terms, lane, add_to_row);
    } else {
      sum_columns(terms, lane, add_to_column);
    }
    __syncwarp();
  }

  /// A factor may be NaN at a masked score.
  static RAPT_INLINE float times(float term, float factor) { return term == 0 ? 0 : term * factor; }

 private:
  using Program = HeadProgram<kOptions.program>;
  static constexpr Lookup kLookup = kOptions.program.lookups[kWhich];

  struct Add {
    RAPT_INLINE void operator()(auto* sum, auto term) const { ptx::red_add(sum, term); }
  };

  /// The value of a node that does not depend on the score, at a place counted from the corner.
  template <u8 kNode>
  [[nodiscard]] RAPT_INLINE auto node_at(int row, int column) const {
    row += corner_.row;
    column += corner_.column;
    const ScorePlace place{corner_.sequence, corner_.head, kTransposed ? column : row,
                           kTransposed ? row : column};
    typename Program::Value values[kNode + 1];
    for_each_node<kOptions.program.after_bias.first, kNode>([&]<int kIndex>() __attribute__((
        always_inline)) { Program{}.template compute<kIndex>(params_, 0, place, values); });
    constexpr ScoreType kType = kScoreNodes[kNode].type;
    return values[kNode].template as<kType>();
  }

  /// Far from the main diagonal, a distance that is clamped or put in buckets often does.
  [[nodiscard]] RAPT_INLINE bool reads_one_element(int lane) const {
    int elements[diagonals_per_lane(kCount)];
#pragma unroll
    for (int i = 0; i < diagonals_per_lane(kCount); ++i)
      elements[i] = node_at<kLookup.element>(0, diagonal_of(kCount, lane, i));
    const int first = ptx::uniform(elements[0]);
    bool differs = false;
#pragma unroll
    for (const int element : elements) differs |= element != first;
    return !ptx::any(differs);
  }

  template <class Memory, class WithFactor>
  RAPT_INLINE void scatter(const float (&terms)[kCount], const int (&slots)[kCount], int lane,
                           Memory memory, WithFactor with_factor) const {
    const int base = node_at<kLookup.base>(0, 0);
    const int step = node_at<kLookup.step>(0, 0);
    // The fixed point has too few digits for float32.
    if constexpr (kOptions.type != Scalar::float32) {
      if (const SlotSums<kCount> sums(slots); sums.fits()) {
        return sums.sum(terms, memory(), lane, [&](i64 slot, float sum) {
          target_.add(base + slot * step, with_factor(sum), Add{});
        });
      }
    }
    ScatterRun<Add> run{target_};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (half_of(i) == half) run.add(base + slots[i] * step, with_factor(terms[i]));
      }
    }
    run.finish();
  }

  const ScoreParams& params_;
  ScatterSum target_;
  FragmentCorner corner_;
};

/// All the lookups, for the main backward kernel. The program must have a unit derivative: that
/// kernel's dS is then the gradient of the final scores, and no lookup depends on a score.
/// `kExact` is what the sums say, as a constant, which keeps the other form out of the mainloop.
template <ScoreOptions kOptions, int kQueries, bool kExact>
class LookupGradients {
  static constexpr ScoreProgram kProgram = kOptions.program;
  static constexpr int kCount = kQueries / 2;

  /// The first lookup that needs no more than its slots. They are kept from the scores' pass.
  static constexpr int kNoted = [] {
    for (int which = 0; which < kProgram.lookup_count; ++which) {
      const Lookup lookup = kProgram.lookups[which];
      if (lookup.is_scattered() && kFacts.has_common_factor(lookup)) return which;
    }
    return -1;
  }();

 public:
  /// Apply the rules with this, and pass their slots to `note`.
  static constexpr int kVariable = kNoted < 0 ? kByScaledDot : kByLookup + kNoted;

  RAPT_INLINE void note(int i, int slot) { slots_[i] = slot; }

  template <class Rules, class Memory>
  RAPT_INLINE void add(const ScoreParams& params, const LookupSums& sums,
                       const FragmentCorner& corner, const Rules& rules, const float (&ds)[kCount],
                       Memory memory) const {
    for_each_node<0, kProgram.lookup_count - 1>([&]<int kWhich>() __attribute__((always_inline)) {
      constexpr bool kCommon = kFacts.has_common_factor(kProgram.lookups[kWhich]);
      ScatterSum sum = sums.of[kWhich];
      sum.exact = kExact;
      const LookupGradient<kOptions, kQueries, true, kWhich> gradient(params, sum, corner);
      if constexpr (kWhich == kNoted || (kCommon && !kProgram.lookups[kWhich].is_scattered())) {
        gradient.template add<true>(ds, slots_, memory);
      } else {
        float terms[kCount];
        int slots[kCount];
        rules.template visit_lookup<kWhich>([&](int i, float factor, int slot) {
          terms[i] = kCommon ? ds[i] : gradient.times(ds[i], factor);
          slots[i] = slot;
        });
        gradient.template add<kCommon>(terms, slots, memory);
      }
    });
  }

 private:
  int slots_[kCount];
};

}  // namespace rapt::cuda
