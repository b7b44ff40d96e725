// Tiles in shared memory: moving them by TMA and multiplying them by wgmma.
#pragma once

#include "cuda/kernels/hopper/pipeline.cuh"
#include "cuda/kernels/ptx/tma.cuh"
#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda::hopper {

/// The rows of one head of one sequence, as TMA coordinates in the tensor map of a `Source`.
class MappedRows {
 public:
  struct Place {
    int first_row;
    int fine;
    int coarse;
  };

  RAPT_INLINE MappedRows(const Source& tensor, Place place) : map_(tensor.map), place_(place) {}

  RAPT_INLINE MappedRows(const Source& tensor, int element_bytes, BatchIndex batch, int head,
                         int start, int rows)
      : MappedRows(tensor, element_bytes, tensor.layout.offset(batch, head), start, rows) {}

  /// `matrix` is the offset of the head's row 0.
  RAPT_INLINE MappedRows(const Source& tensor, int element_bytes, i64 matrix, int start, int rows)
      : map_(tensor.map), place_{.first_row = Source::kRows - rows} {
    const u64 offset = static_cast<u64>(matrix + static_cast<u64>(tensor.layout.row) *
                                                     (start - place_.first_row)) *
                       element_bytes;
    place_.fine = static_cast<int>(offset >> Source::kFineShift) & (Source::kRows - 1);
    place_.coarse = static_cast<int>(offset >> Source::kCoarseShift);
  }

  [[nodiscard]] RAPT_INLINE Place place() const { return place_; }

  /// One thread calls this. Elements past the end arrive as zeros. `policy` is an optional L2 hint.
  template <TileShape kShape, class... Policy>
  RAPT_INLINE void load(u32 to, int row, u32 barrier, int column = 0, Policy... policy) const {
#pragma unroll
    for (int panel = 0; panel < kShape.panels(); ++panel) {
      ptx::cp_async_bulk_tensor(to + panel * kShape.panel_bytes(), map_,
                                column + panel * kShape.panel_columns(), place_.first_row + row,
                                place_.fine, place_.coarse, barrier, policy...);
    }
  }

  /// The reverse. Rows and columns past the end are left out.
  template <TileShape kShape>
  RAPT_INLINE void store(u32 from, int row, int column = 0) const {
#pragma unroll
    for (int panel = 0; panel < kShape.panels(); ++panel) {
      ptx::cp_async_bulk_tensor_store(map_, column + panel * kShape.panel_columns(),
                                      place_.first_row + row, place_.fine, place_.coarse,
                                      from + panel * kShape.panel_bytes());
    }
  }

  template <TileShape kShape>
  RAPT_INLINE void prefetch(int row) const {
#pragma unroll
    for (int panel = 0; panel < kShape.panels(); ++panel) {
      ptx::cp_async_bulk_prefetch_tensor(map_, panel * kShape.panel_columns(),
                                         place_.first_row + row, place_.fine, place_.coarse);
    }
  }

 private:
  const TensorMap& map_;
  Place place_;
};

RAPT_INLINE MappedRows query_rows(const Source& tensor, const Sequence& sequence, int head,
                                  int element_bytes = 2) {
  return {tensor, element_bytes, sequence.batch, head, sequence.q_start, sequence.q_rows};
}

RAPT_INLINE MappedRows key_rows(const Source& tensor, const Sequence& sequence, int head,
                                int element_bytes = 2) {
  return {tensor, element_bytes, sequence.batch, head, sequence.k_start, sequence.k_rows};
}

RAPT_INLINE MappedRows bias_rows(const Source& bias, const TileShape& tile,
                                 const Sequence& sequence, int head) {
  return {bias, tile.element_bytes, sequence.batch, head, 0, sequence.q_rows};
}

/// Loads a stage that holds `kParts` tiles, which lie side by side in `rows`. A whole warp calls
/// it.
template <TileShape kShape, int kParts = 1, class... Policy>
RAPT_INLINE void fill(const Stage& stage, u32 tiles, const MappedRows& rows, int row,
                      int column = 0, Policy... policy) {
  in_one_lane([&] {
    ptx::mbarrier_arrive_expect_tx(stage.full(), kParts * kShape.bytes());
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      rows.load<kShape>(tiles + part * kShape.bytes(), row, stage.full(),
                        column + part * kShape.columns, policy...);
    }
  });
}

/// The axis that a GEMM sums over: `columns` is K-major, `rows` MN-major. Any tile serves as both.
enum class Over : u8 { columns, rows };

/// A tile as an operand of wgmma, from `row` and `column` on. The column starts a panel.
template <TileShape kShape, Over kOver>
class Operand {
 public:
  static constexpr bool kTransposed = kOver == Over::rows;

  explicit RAPT_INLINE Operand(u32 tile, int row = 0, int column = 0)
      : start_((tile + kShape.plain_offset(row, column)) / 16 + (kPanelStride << 16)) {}

  /// The matrix descriptor for the `k`th 32 bytes of the summed axis.
  [[nodiscard]] RAPT_INLINE u64 at(int k) const {
    const int index = k * 32 / kShape.element_bytes;
    const u32 offset = kTransposed ? kShape.plain_offset(index, 0) : kShape.plain_offset(0, index);
    return static_cast<u64>(kEightRowStride | kSwizzle << 30) << 32 | (start_ + offset / 16);
  }

 private:
  // Strides count 16 bytes. The one between panels matters only when M or N runs across them.
  static constexpr u32 kPanelStride = kTransposed ? kShape.panel_bytes() / 16 : 1;
  static constexpr u32 kEightRowStride = 8 * kShape.span / 16;
  static constexpr u32 kSwizzle = kShape.span == 128 ? 1 : 2;

  u32 start_;
};

/// Issues one wgmma, d = A B or d += A B, over the `k`th 32 bytes of the summed axis.
template <Scalar kType, int kCount, class A, class B>
RAPT_INLINE void multiply_step(float (&d)[kCount], const A& a, const B& b, int k, bool add) {
  ptx::Wgmma<2 * kCount>::template run<kType, A::kTransposed, B::kTransposed>(d, a.at(k), b.at(k),
                                                                              add);
}

/// The same, with A as a packed fragment.
template <Scalar kType, int kCount, int kColumns, class B>
RAPT_INLINE void multiply_step(float (&d)[kCount], const PackedFragment<kColumns>& a, const B& b,
                               int k, bool add) {
  ptx::Wgmma<2 * kCount>::template run<kType, B::kTransposed>(d, a.pairs + 4 * k, b.at(k), add);
}

/// Issues the wgmmas for a GEMM of K = `kDepth`. `d` must be initialised even if it is overwritten.
/// That is free, and ptxas 13.0 can otherwise merge two undefined accumulators and drop a GEMM.
template <Scalar kType, int kDepth, int kCount, class A, class B>
RAPT_INLINE void gemm(float (&d)[kCount], const A& a, const B& b, bool add) {
#pragma unroll
  for (int k = 0; k < ceil_div(kDepth * bytes_of(kType), 32); ++k) {
    multiply_step<kType>(d, a, b, k, add || k > 0);
  }
}

/// Where a lane gives its row to ldmatrix or stmatrix, for a warp's rows of a tile from `row` on.
template <TileShape kShape>
RAPT_INLINE u32 matrix_corner(int row) {
  const int lane = ptx::lane_here();
  return kShape.offset(row + matrix_lane_row(lane), matrix_lane_column(lane));
}

/// Writes a warp's packed fragment into a tile, from `row` on.
template <TileShape kShape, int kWords>
RAPT_INLINE void write_packed(const u32 (&pairs)[kWords], u32 tile, int row) {
  const u32 corner = matrix_corner<kShape>(row);
#pragma unroll
  for (int i = 0; i < kWords; i += 4) {
    ptx::stmatrix(tile + kShape.moved(corner, 0, 4 * i),
                  {{pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]}});
  }
}

/// The reverse.
template <TileShape kShape, int kWords>
RAPT_INLINE void read_packed(u32 (&pairs)[kWords], u32 tile, int row) {
  const u32 corner = matrix_corner<kShape>(row);
#pragma unroll
  for (int i = 0; i < kWords; i += 4) {
    const ptx::Words block = ptx::ldmatrix(tile + kShape.moved(corner, 0, 4 * i));
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs[i + j] = block.word[j];
  }
}

/// Writes a warp's `values` times `factor` into a tile, from `row` on.
template <Scalar kType, TileShape kShape, int kCount>
RAPT_INLINE void write_scaled(const float (&values)[kCount], float factor, u32 tile, int row) {
  constexpr int kWords = round_up(kCount / 2, 4);
  u32 pairs[kWords] = {};
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    pairs[i] = ptx::pack<kType>(values[2 * i] * factor, values[2 * i + 1] * factor);
  }
  write_packed<kShape>(pairs, tile, row);
}

}  // namespace rapt::cuda::hopper
