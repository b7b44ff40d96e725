// dO . O for the rows of a tile of queries. A thread takes 16 columns of a row, the unit of the
// residual.
#pragma once

#include "cuda/kernels/gradient_params.hpp"
#include "cuda/kernels/tiles/residual.cuh"
#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda {

RAPT_INLINE i64 row_of(const Strided& tensor, const WorkTile& work_tile, int row) {
  return tensor.offset(work_tile.sequence.batch, work_tile.head, work_tile.sequence.q_start + row);
}

/// One group of columns of a row, loaded first and used later so that several are in flight.
template <PrepareConfig kConfig, Scalar kElement = kConfig.type>
class ColumnGroup {
 public:
  RAPT_INLINE void load(const PrepareParams& params, const WorkTile& work_tile, int row,
                        int column) {
    const auto piece_of = [&](const Strided& tensor, int element_bytes, int first) {
      return *reinterpret_cast<const ptx::Words*>(
          tensor.at<char>((row_of(tensor, work_tile, row) + first) * element_bytes));
    };
    const RowResults& results = params.results;
    if (results.residual.present) residual_ = piece_of(results.residual, 1, column);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int first = column + kPieceColumns * piece;
      if (first >= kConfig.value_dim) return;
      out_[piece] = piece_of(results.out, bytes_of(kElement), first);
      dout_[piece] = piece_of(params.dout, bytes_of(kElement), first);
    }
  }

  [[nodiscard]] RAPT_INLINE float dot(const PrepareParams& params) const {
    const float keep_scale = params.scores.dropout.keep_scale;
    const float keep_rate = keep_scale == 0 ? 0 : ptx::rcp(keep_scale);
    float sum = 0;
#pragma unroll
    for (int column = 0; column < kResidualGroup; ++column) {
      float out = element(out_, column);
      if constexpr (kElement != Scalar::float32) {
        const float rounded = out;
        if (params.results.residual.present) {
          out = with_residual<kElement>(rounded, residual_of(residual_, column));
          if (kConfig.dropout) {
            out = snapped_to_kept_value<kElement>(rounded, out, keep_scale, keep_rate, [](float x) {
              return ptx::unpack<kElement>(ptx::pack<kElement>(x, 0), 0);
            });
          }
        }
      }
      sum = fmaf(out, element(dout_, column), sum);
    }
    return sum;
  }

 private:
  static constexpr int kPieceColumns = 16 / bytes_of(kElement);
  static constexpr int kPieces = kResidualGroup / kPieceColumns;

  static RAPT_INLINE float element(const ptx::Words (&pieces)[kPieces], int column) {
    const u32 word =
        pieces[column / kPieceColumns].word[column % kPieceColumns * 4 / kPieceColumns];
    if constexpr (kElement == Scalar::float32) {
      return __uint_as_float(word);
    } else {
      return ptx::unpack<kElement>(word, column % 2);
    }
  }

  ptx::Words out_[kPieces] = {};
  ptx::Words dout_[kPieces] = {};
  ptx::Words residual_ = {};
};

/// Leaves one for each row of the tile in `dots`. `thread` counts within the team.
template <PrepareConfig kConfig>
RAPT_INLINE void row_dots(const PrepareParams& params, const WorkTile& work_tile, int thread,
                          float* dots) {
  constexpr int kThreads = PrepareConfig::kTeamThreads;
  constexpr int kQueries = LseDeltaTile::kQueries;
  constexpr int kGroups = ceil_div(kConfig.value_dim, kResidualGroup);
  constexpr int kRowLanes = kGroups <= 2 ? 2 : kGroups <= 4 ? 4 : kGroups <= 8 ? 8 : 16;
  static_assert(kQueries * kRowLanes % kThreads == 0);
  constexpr int kPassRows = kThreads / kRowLanes;
  constexpr int kPasses = min(kQueries / kPassRows, 4 / bytes_of(kConfig.type));
#pragma unroll 1
  for (int first = thread / kRowLanes; first < kQueries; first += kPasses * kPassRows) {
    float sums[kPasses] = {};
#pragma unroll 1
    for (int group = thread % kRowLanes; group < kGroups; group += kRowLanes) {
      ColumnGroup<kConfig> groups[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = work_tile.tile * kQueries + first + pass * kPassRows;
        if (row < work_tile.sequence.q_rows)
          groups[pass].load(params, work_tile, row, group * kResidualGroup);
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) sums[pass] += groups[pass].dot(params);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int lanes = 1; lanes < kRowLanes; lanes *= 2) {
        sums[pass] += ptx::shfl_xor(sums[pass], lanes);
      }
      if (thread % kRowLanes == 0) dots[first + pass * kPassRows] = sums[pass];
    }
  }
}

}  // namespace rapt::cuda
