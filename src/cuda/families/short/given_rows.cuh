// What the backward kernel may be told of its rows, in place of working it out.
//
// A caller who merges results over several blocks of keys passes the merged output and LSE, which
// the keys at hand do not determine. One who differentiates the LSE passes that gradient.
#pragma once

#include "cuda/families/short/feed.cuh"
#include "cuda/families/short/seat.cuh"
#include "cuda/kernels/tiles/row_stats.cuh"

namespace rapt::cuda::short_keys {

/// What turns a row's weights into probabilities, and its row term.
struct RowTerms {
  float factor;
  float delta;
};

template <BackwardConfig kConfig>
class GivenRows {
 public:
  explicit RAPT_INLINE GivenRows(const BackwardParams& params) : params_(params) {}

  [[nodiscard]] RAPT_INLINE bool any() const { return params_.lse.present || params_.dlse.present; }

  /// A thread reads each row, into shared memory. The block has to synchronise before `amend`.
  RAPT_INLINE void read(const Sequence& sequence, Slab slab, u32 step) const {
    const BackwardParams& params = afresh(params_, step);
    const int thread = ptx::thread_here();
    const auto element = [&](const Strided& tensor) {
      return tensor.offset(sequence.batch, slab.head, sequence.q_start + slab.row + thread);
    };
    GivenRow row{0, kInfinity, 0};
    if (thread < min(kWarpgroupRows, sequence.q_rows - slab.row)) {
      if (params.dlse.present) row.delta = -*params.dlse.at<float>(element(params.dlse));
      if (params.lse.present) {
        const u16* const out = params.out.at<u16>(element(params.out));
        const u16* const dout = params.dout.layout.at<u16>(element(params.dout.layout));
        const RowStats stats = given_stats<kType, kConfig.value_dim>(
            LseTerms::load(params.lse.at<float>(element(params.lse)), params.lse.column),
            params.scores.scale_log2, reinterpret_cast<const u32*>(dout), row.delta);
        row.shift = stats.shift;
        row.offset = stats.offset;
#pragma unroll 4
        for (int column = 0; column < kConfig.value_dim; column += 8) {
          row.delta =
              dot(ptx::ld_global_v4(out + column), ptx::ld_global_v4(dout + column), row.delta);
        }
      }
    }
    if (thread < kWarpgroupRows) given(thread) = row;
    __syncwarp();
  }

  /// `row` follows from the keys at hand alone, for weights that are relative to the score `max`.
  RAPT_INLINE void amend(RowTerms& row, int query, float max) const {
    const GivenRow told = given(query);
    if (params_.lse.present) {
      // More keys can only lower a probability, however the LSE was rounded. A NaN must stay.
      const float exponent = fmaf(max - told.shift, params_.scores.scale_log2, -told.offset);
      row = {min(ptx::ex2(exponent), row.factor), 0};
    }
    row.delta += told.delta;
  }

 private:
  static constexpr Scalar kType = kConfig.scores.type;
  static constexpr u32 kGiven = kConfig.shared_map().given;

  static RAPT_INLINE float dot(const ptx::Words& a, const ptx::Words& b, float sum) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sum = fmaf(ptx::unpack<kType>(a.word[i / 2], i % 2), ptx::unpack<kType>(b.word[i / 2], i % 2),
                 sum);
    }
    return sum;
  }

  static RAPT_INLINE GivenRow& given(int query) {
    return ptx::shared_object<GivenRow>(ptx::dynamic_shared() + kGiven + query * sizeof(GivenRow));
  }

  const BackwardParams& params_;
};

}  // namespace rapt::cuda::short_keys
