// Softmax over tiles of keys, for the two rows that a lane has.
//
// Any reference point gives the same softmax; the running maximum only keeps the exponentials in
// range. So a tile first tries the reference it inherits, and skips the maximum, its shuffles and
// the rescaling of the output. The row sums, needed anyway, show whether that went well. If not,
// the scores are still intact: the tile is done again the careful way, and so are all later ones,
// which bounds the waste at one tile on inputs whose scores keep climbing.
#pragma once

#include "cuda/kernels/tiles/row_stats.cuh"

namespace rapt::cuda {

template <Scalar kType>
class OnlineSoftmax {
 public:
  // Both of these turn a tile's scores into packed, unnormalised probabilities.

  template <int kCount>
  RAPT_INLINE void first_tile(float (&scores)[kCount], u32 (&probabilities)[kCount / 2],
                              float to_exponent) {
    move_reference(scores, to_exponent);
    sum_and_pack(probabilities, sum_, [&](int i) { return weight(scores, i, to_exponent); });
  }

  /// Rescales `out`, the sum of the earlier tiles' weighted values, if the reference moves.
  /// `kPeeled` gives the first attempt its own copy of the code, which takes a few more registers.
  template <bool kPeeled = false, int kCount, int kOutCount>
  RAPT_INLINE void next_tile(float (&scores)[kCount], u32 (&probabilities)[kCount / 2],
                             float (&out)[kOutCount], float to_exponent) {
    float tile_sum[2];
    const auto attempt = [&] {
      sum_and_pack(probabilities, tile_sum, [&](int i) { return weight(scores, i, to_exponent); });
    };
    bool careful = mood_ != Mood::hopeful;
    bool done = false;
    if (kPeeled && !careful) {
      attempt();
      careful = went_wrong(tile_sum);
      done = !careful;
    }
#pragma unroll 1
    while (!done) {
      if (careful) {
        const float before[2] = {max_[0], max_[1]};
        move_reference(scores, to_exponent);
        rescale(before, out, to_exponent);
      }
      attempt();
      if (careful || !went_wrong(tile_sum)) break;
      careful = true;
    }
    sum_[0] += tile_sum[0];
    sum_[1] += tile_sum[1];
  }

  /// For float32 inputs: always careful, and leaves the probabilities in `scores`.
  template <int kCount, int kOutCount>
  RAPT_INLINE void exact_tile(float (&scores)[kCount], float (&out)[kOutCount], float to_exponent) {
    const float before[2] = {max_[0], max_[1]};
    move_reference(scores, to_exponent);
    rescale(before, out, to_exponent);
    float tile_sum[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = weight(scores, i, to_exponent);
      tile_sum[half_of(i)] += scores[i];
    }
    sum_[0] += tile_sum[0];
    sum_[1] += tile_sum[1];
  }

  /// A row's sum and its reference. All four lanes of the row call it.
  [[nodiscard]] RAPT_INLINE float sum(int half) const {
    return across_row(sum_[half], [](float a, float b) { return a + b; });
  }
  [[nodiscard]] RAPT_INLINE float max(int half) const { return max_[half]; }

 private:
  /// Far below overflow, because a key that outweighs the rest of its row by more than this must
  /// get a probability of exactly 1, or its rounding would spoil the row's small gradients.
  static constexpr float kLargestSum = 256;

  /// The same in the whole warp. Only a hopeful one skips the maximum.
  enum class Mood : u32 {
    hopeful,
    unsettled,  ///< Some row has no reference yet, or needs a shift.
    climbing,   ///< Hoping has failed once.
  };

  RAPT_INLINE bool went_wrong(const float (&tile_sum)[2]) {
    const bool wrong = ptx::any(fmaxf(tile_sum[0], tile_sum[1]) > kLargestSum);
    if (wrong) mood_ = Mood::climbing;
    return wrong;
  }

  template <int kCount>
  [[nodiscard]] RAPT_INLINE float weight(const float (&scores)[kCount], int i,
                                         float to_exponent) const {
    return ptx::ex2(fmaf(scores[i], to_exponent, -offset_[half_of(i)]));
  }

  template <int kPairs, class Weight>
  static RAPT_INLINE void sum_and_pack(u32 (&probabilities)[kPairs], float (&sums)[2],
                                       Weight weight) {
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const float first = weight(2 * pair);
      const float second = weight(2 * pair + 1);
      sums[pair % 2] = pair < 2 ? first + second : sums[pair % 2] + (first + second);
      probabilities[pair] = ptx::pack<kType>(first, second);
    }
  }

  /// Takes the true maximum as the reference, and subtracts its shift from the scores.
  template <int kCount>
  RAPT_INLINE void move_reference(float (&scores)[kCount], float to_exponent) {
    float max[2][2] = {{max_[0], max_[0]}, {max_[1], max_[1]}};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      max[half_of(i)][i % 2] = fmaxf(max[half_of(i)][i % 2], scores[i]);
    }
    float shift[2];
    bool unusual = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      max_[half] = across_row(fmaxf(max[half][0], max[half][1]),
                              [](float a, float b) { return fmaxf(a, b); });
      const RowStats reference = reference_for<kType>(max_[half], to_exponent);
      offset_[half] = reference.offset;
      shift[half] = reference.shift;
      unusual |= reference.shift != 0 || max_[half] == -kInfinity;
    }
    unusual = ptx::any(unusual);
    if (unusual) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] -= shift[half_of(i)];
    }
    if (mood_ != Mood::climbing) mood_ = unusual ? Mood::unsettled : Mood::hopeful;
  }

  template <int kOutCount>
  RAPT_INLINE void rescale(const float (&max_before)[2], float (&out)[kOutCount],
                           float to_exponent) {
    if (!ptx::any(max_[0] != max_before[0] || max_[1] != max_before[1])) return;
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factor[half] = reference_change<kType>(max_before[half], max_[half], to_exponent);
      sum_[half] *= factor[half];
    }
#pragma unroll
    for (int i = 0; i < kOutCount; ++i) out[i] *= factor[half_of(i)];
  }

  float max_[2] = {-kInfinity, -kInfinity};  ///< As of the last careful tile.
  float offset_[2] = {};
  float sum_[2] = {};  ///< This lane's part.
  Mood mood_ = Mood::unsettled;
};

}  // namespace rapt::cuda
