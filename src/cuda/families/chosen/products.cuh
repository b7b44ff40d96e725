// A warp's two kinds of GEMM, on 16 rows that lie anywhere in global memory.
//
// No row is used twice by a warp, so rows go straight to registers, 16 bytes at a time, and
// neighbouring warps share them through L1. The elements then reach the wrong lanes for an MMA, but
// no shuffle is needed. Both factors of a dot product have their columns in the same wrong order,
// and a weighted sum leaves its columns in that of `slab_register`. fp8 is widened as it arrives.
// float32 is multiplied by FMAs, into the same registers.
#pragma once

#include "cuda/families/chosen/config.hpp"
#include "cuda/kernels/ptx/mma.cuh"
#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda::chosen {

/// 16 x 16 scores, or weights.
using Fragment = float[8];
/// The registers that hold 16 x `kSlabColumns` sums. Of each 64 columns, a lane has 16 adjacent.
inline constexpr int kSlabCount = kSlabColumns / 2;

/// The register of the lane's column `column`, in its row `half`.
constexpr int slab_register(int half, int column) { return column % 8 * 4 + 2 * half + column / 8; }

/// Calls `visit(column, quad)` with each four adjacent sums of the lane's row `half`.
template <int kCount>
RAPT_INLINE void for_each_quad(const float (&sums)[kCount], int half, auto visit) {
#pragma unroll
  for (int i = 0; i < kCount / 2; i += 4) {
    const auto at = [&](int j) {
      return sums[i / 16 * kSlabCount + slab_register(half, i % 16 + j)];
    };
    visit(i / 16 * kSlabColumns + 8 * lane_column() + i % 16, float4{at(0), at(1), at(2), at(3)});
  }
}

/// 16 values, which the lanes from `first` on hold.
template <class T>
struct InLanes {
  T own;
  int first = 0;

  RAPT_INLINE T operator[](int index) const { return ptx::shfl(own, first + index); }
};

/// The addresses of 16 rows. One that is 0 stands for zeros.
using RowAddresses = InLanes<u64>;

/// A tensor with `kDim` columns of `kStored`, for GEMMs in `kType`.
template <Scalar kType, Scalar kStored, int kDim>
struct Matrix {
  static constexpr Scalar kElement = kType;
  static constexpr int kColumns = kDim;

  static RAPT_INLINE u64 address(const Strided& tensor, i64 offset) {
    return reinterpret_cast<u64>(tensor.at<char>(offset * bytes_of(kStored)));
  }

  /// 16 bytes of `kType`, or zeros past the row's end. They start at `column` plus `ahead`, which,
  /// if a constant, becomes part of the instruction.
  static RAPT_INLINE ptx::Words load(u64 row, int column, int ahead = 0) {
    const bool exists = row != 0 && column < kDim - ahead;
    const u64 from = row + u64{static_cast<u32>(column)} * bytes_of(kStored) +
                     u64{static_cast<u32>(ahead)} * bytes_of(kStored);
    if constexpr (kStored == Scalar::float8_e4m3) {
      const uint2 eight = ptx::ld_global_v2_or_zeros(from, exists);
      return {{ptx::widen_e4m3<kType>(eight.x, 0), ptx::widen_e4m3<kType>(eight.x, 1),
               ptx::widen_e4m3<kType>(eight.y, 0), ptx::widen_e4m3<kType>(eight.y, 1)}};
    } else {
      return ptx::ld_global_v4_or_zeros(from, exists);
    }
  }
};

/// The dot products of 16 rows of `Left` with rows of `Right`. If `kResident`, the left rows stay
/// in registers.
template <class Left, class Right, bool kResident>
class Dots {
 public:
  explicit RAPT_INLINE Dots(const RowAddresses& rows)
      : rows_{rows[lane_row()], rows[lane_row() + 8]} {
#pragma unroll
    for (int i = 0; kResident && i < 2 * kSteps; ++i)
      kept_[i / 2][i % 2] = Left::load(rows_[i % 2], first_column(), i / 2 * 32);
  }

  RAPT_INLINE void add(Fragment& dots, const RowAddresses& right) const {
    if constexpr (kType == Scalar::float32) {
      add_by_fmas(dots, right);
    } else {
      const u64 rows[2] = {right[lane_row()], right[lane_row() + 8]};
#pragma unroll(kStepsInFlight)
      for (int step = 0; step < kSteps; ++step) {
        ptx::Words a[2];
        ptx::Words b[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if constexpr (kResident) a[half] = kept_[step][half];
          if constexpr (!kResident) a[half] = Left::load(rows_[half], first_column(), step * 32);
          b[half] = Right::load(rows[half], first_column(), step * 32);
        }
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const u32 left[4] = {a[0].word[i], a[1].word[i], a[0].word[i + 1], a[1].word[i + 1]};
          ptx::mma<kType>(dots, left, b[0].word + i);
          ptx::mma<kType>(dots + 4, left, b[1].word + i);
        }
      }
    }
  }

 private:
  static constexpr Scalar kType = Left::kElement;
  static constexpr int kSteps = ceil_div(Left::kColumns, 32);
  /// Without a loop around a short row, ptxas 13.0 starts so many loads in backward that it spills.
  static constexpr int kStepsInFlight = kResident ? kSteps : kSteps >= 8 ? 4 : 2;
  static_assert(!kResident || kType != Scalar::float32);

  static RAPT_INLINE int first_column() { return 4 * lane_column(); }

  /// Each 16 columns are summed by themselves first, which keeps the error of a long sum small.
  RAPT_INLINE void add_by_fmas(Fragment& dots, const RowAddresses& right) const {
    u64 rows[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) rows[j] = right[lane_column() + j / 2 * 8 + j % 2];
#pragma unroll 1
    for (int first = 0; first < Left::kColumns; first += 16) {
      Fragment sums = {};
#pragma unroll 2
      for (int column = first; column < first + 16; column += 4) {
        const ptx::Words a[2] = {Left::load(rows_[0], column), Left::load(rows_[1], column)};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const ptx::Words b = Right::load(rows[j], column);
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            float& sum = sums[j / 2 * 4 + i / 4 * 2 + j % 2];
            sum = fmaf(__uint_as_float(a[i / 4].word[i % 4]), __uint_as_float(b.word[i % 4]), sum);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) dots[i] += sums[i];
    }
  }

  u64 rows_[2];
  ptx::Words kept_[kResident ? kSteps : 1][2];
};

/// `kSlabColumns` of 16 rows, of which `add` takes 16 weighted sums.
template <class Rows, bool = Rows::kElement == Scalar::float32>
class Slab {
 public:
  /// Only starts the loads, so it can be called ahead.
  RAPT_INLINE void load(const RowAddresses& rows, int column, int ahead = 0) {
#pragma unroll
    for (int j = 0; j < 4; ++j)
      rows_[j] =
          Rows::load(rows[lane_column() + j / 2 * 8 + j % 2], column + 8 * lane_row(), ahead);
  }

  RAPT_INLINE void add(float* sums, const Fragment& weights) const {
    u32 left[4];
    pack_fragment<Rows::kElement>(weights, left);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const u32 halves = j % 2 == 0 ? 0x5410 : 0x7632;
      const u32 right[2] = {ptx::prmt(rows_[0].word[j / 2], rows_[1].word[j / 2], halves),
                            ptx::prmt(rows_[2].word[j / 2], rows_[3].word[j / 2], halves)};
      ptx::mma<Rows::kElement>(sums + 4 * j, left, right);
    }
  }

 private:
  ptx::Words rows_[4];
};

template <class Rows>
class Slab<Rows, true> {
 public:
  RAPT_INLINE void load(const RowAddresses& rows, int column, int ahead = 0) {
    rows_ = rows;
    column_ = column + ahead + 8 * lane_column();
  }

  /// The 16 rows are summed by themselves first.
  RAPT_INLINE void add(float* sums, const Fragment& weights) const {
    float own[kSlabCount] = {};
#pragma unroll 1
    for (int holder = 0; holder < 4; ++holder) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (half_of(i) == 1) continue;
        const u64 row = rows_[2 * holder + column_of(i)];
        const int from = ptx::lane() / 4 * 4 + holder;
        const float both[2] = {ptx::shfl(weights[i], from), ptx::shfl(weights[i + 2], from)};
#pragma unroll
        for (int column = 0; column < 16; column += 4) {
          const ptx::Words quad = Rows::load(row, column_, column);
#pragma unroll
          for (int j = 0; j < 8; ++j) {
            float& sum = own[slab_register(j / 4, column + j % 4)];
            sum = fmaf(both[j / 4], __uint_as_float(quad.word[j % 4]), sum);
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kSlabCount; ++i) sums[i] += own[i];
  }

 private:
  RowAddresses rows_;
  int column_;
};

}  // namespace rapt::cuda::chosen
