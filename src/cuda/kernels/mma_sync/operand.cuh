// GEMM operands in shared memory: loading them by cp.async, and reading them by ldmatrix.
#pragma once

#include "cuda/kernels/mma_sync/operand_shape.hpp"
#include "cuda/kernels/ptx/cp_async.cuh"
#include "cuda/kernels/ptx/math.cuh"
#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda::portable {

/// The rows of one head of one sequence, from `row` to its end.
struct Rows {
  BatchIndex batch;
  int head;
  int start;  ///< In the tensor.
  int count;

  static RAPT_INLINE Rows queries(const Sequence& sequence, int head, int row) {
    return {sequence.batch, head, sequence.q_start + row, sequence.q_rows - row};
  }
  static RAPT_INLINE Rows keys(const Sequence& sequence, int head, int row) {
    return {sequence.batch, head, sequence.k_start + row, sequence.k_rows - row};
  }
};

/// The order in which ldmatrix delivers the four 8 x 8 quarters of a 16 x 16 block.
enum class Quarters : u8 { down_first, across_first };

/// Divides a tile among threads. In each pass a thread copies 16 bytes from each panel of a row.
template <TileShape kTile, int kThreads>
struct RowLoader {
  static constexpr int kRowThreads = kTile.span / 16;
  static constexpr int kRows = kTile.rows;
  static constexpr int kPassRows = kThreads / kRowThreads;
  static constexpr int kWarpPassRows = ptx::kWarpThreads / kRowThreads;
  static constexpr int kPasses = ceil_div(kTile.rows, kPassRows);

  u32 thread;

  [[nodiscard]] RAPT_INLINE int row(int pass) const {
    return pass * kPassRows + thread / kRowThreads;
  }
  [[nodiscard]] RAPT_INLINE int lane() const { return thread % ptx::kWarpThreads; }
  /// The `index`th of the rows that this thread's warp copies, over all passes.
  [[nodiscard]] RAPT_INLINE int row_in_warp(u32 index) const {
    return index / kWarpPassRows * kPassRows + thread / ptx::kWarpThreads * kWarpPassRows +
           index % kWarpPassRows;
  }
  [[nodiscard]] RAPT_INLINE bool has_row(int pass) const {
    return (pass + 1) * kPassRows <= kTile.rows || row(pass) < kTile.rows;
  }
  [[nodiscard]] RAPT_INLINE int column() const { return thread % kRowThreads * 8; }
  /// Where this thread's bytes go in the first panel of `tile`, which is aligned to 128 bytes.
  ///
  /// Do not write this as `tile + offset`. `tile` is warp-uniform, and ptxas 13.0 miscompiles a
  /// cp.async with such an addend and an L2 policy: see ptx/cp_async.cuh. With the swizzle, which
  /// repeats every 8 rows, applied after that sum, only a constant is left to add.
  [[nodiscard]] RAPT_INLINE u32 address(u32 tile, int pass) const {
    const int down = pass * kPassRows;
    const int near = row(0) + down % 8;
    const u32 swizzle = kTile.offset(near, 0) ^ kTile.plain_offset(near, 0);
    return ((tile + kTile.plain_offset(near, column())) ^ swizzle) +
           kTile.plain_offset(down / 8 * 8, 0);
  }
};

template <OperandShape kShape>
class Operand {
 public:
  static constexpr TileShape kTile = kShape.tile;
  static constexpr int kTerms = kShape.terms;

  explicit RAPT_INLINE Operand(u32 address)
      : address_(address), row_scales_(address + kShape.row_scales_offset()) {}

  /// The same operand from `row` on, for reading. `row` is a multiple of 8.
  [[nodiscard]] RAPT_INLINE Operand from_row(int row) const {
    Operand rest = *this;
    rest.address_ += row * kTile.span;
    rest.row_scales_ += 4 * row;
    return rest;
  }

  /// The CTA's `kThreads` threads start loading the chunk at `column`. Rows and columns past the
  /// end become zeros.
  template <int kThreads>
  RAPT_INLINE void load(const Source& source, const Rows& rows, int column,
                        bool with_row_scales) const {
    using Loader = RowLoader<kTile, kThreads>;
    constexpr int kPassRows = Loader::kPassRows;
    const Loader loader{ptx::thread_here()};
    const int row = loader.row(0);
    const int own_column = loader.column();
    const Strided& layout = source.layout;
    const u16* from = layout.at<u16>(layout.offset(rows.batch, rows.head, rows.start + row) +
                                     column + own_column);
    const u32 to = address_ + kTile.offset(row, own_column);
#pragma unroll
    for (int first = 0; first < kTile.rows; first += kPassRows, from += kPassRows * layout.row) {
      if (first + kPassRows > kTile.rows && first + row >= kTile.rows) break;
#pragma unroll
      for (int left = 0; left < kTile.columns; left += kTile.panel_columns()) {
        const bool exists = first < rows.count - row && column + left + own_column < kShape.dim;
#pragma unroll
        for (int term = 0; term < kTerms; ++term) {
          ptx::cp_async_or_zeros<16>(to + term * kTile.bytes() + kTile.plain_offset(first, left),
                                     from + term * kShape.dim + left, exists);
        }
      }
    }
    if (kTerms > 1 && with_row_scales && loader.thread < kTile.rows) {
      const u32 thread = loader.thread;
      const Strided& scales = source.row_scales;
      ptx::cp_async_or_zeros<4>(
          row_scales_ + 4 * thread,
          scales.at<float>(scales.offset(rows.batch, rows.head, rows.start + thread)),
          static_cast<int>(thread) < rows.count);
    }
    __syncwarp();
  }

  /// Starts loading this thread's bytes of one row, whose chunk at `column` is at `from`. fp8
  /// elements fill the first half of each 16 bytes, until `widen`. `policy` is an optional L2
  /// policy; with one, nothing but constants may be added to `RowLoader::address`.
  template <class Loader, class Element, class... Policy>
  RAPT_INLINE void load_row(const Loader& loader, int pass, const Element* from, bool exists,
                            int column, Policy... policy) const {
    if (!loader.has_row(pass)) return;
    const u32 to = loader.address(address_, pass);
    from += loader.column();
#pragma unroll
    for (int left = 0; left < kTile.columns; left += kTile.panel_columns()) {
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
        ptx::cp_async_or_zeros<8 * sizeof(Element)>(
            to + term * kTile.bytes() + kTile.plain_offset(0, left),
            from + term * kShape.dim + left, exists && column + left + loader.column() < kShape.dim,
            policy...);
      }
    }
  }

  template <class Loader>
  RAPT_INLINE void load_row_scale(const Loader& loader, int pass, const float* from,
                                  bool exists) const {
    if (!loader.has_row(pass) || loader.column() != 0) return;
    ptx::cp_async_or_zeros<4>(row_scales_ + 4 * loader.row(pass), from, exists);
  }

  /// Converts fp8 to 16 bits in place. Each thread converts what it loaded, once that has arrived.
  template <Scalar kType, class Loader>
  RAPT_INLINE void widen(const Loader& loader) const {
#pragma unroll 2
    for (int pass = 0; pass < Loader::kPasses && loader.has_row(pass); ++pass) {
#pragma unroll
      for (int left = 0; left < kTile.columns; left += kTile.panel_columns()) {
        const u32 place = loader.address(address_, pass) + kTile.plain_offset(0, left);
        ptx::Words& words = ptx::shared_object<ptx::Words>(place);
        const u32 fours[2] = {words.word[0], words.word[1]};
        ptx::Words wide;
#pragma unroll
        for (int i = 0; i < 4; ++i) wide.word[i] = ptx::widen_e4m3<kType>(fours[i / 2], i % 2);
        words = wide;
      }
    }
  }

  /// Reads 16 x 16 blocks as MMA fragments, at offsets from a warp-uniform origin.
  template <bool kTranspose>
  struct Blocks {
    u32 address;
    int first_column;
    u32 lane_offset;  ///< Of the row whose address this lane gives to ldmatrix.

    RAPT_INLINE void read(u32 (&words)[kTerms][4], int row, int column) const {
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
        const ptx::Words block = ptx::ldmatrix<kTranspose>(
            address + term * kTile.bytes() + kTile.moved(lane_offset, row, first_column + column));
#pragma unroll
        for (int i = 0; i < 4; ++i) words[term][i] = block.word[i];
      }
    }
  };

  template <Quarters kOrder, bool kTranspose>
  [[nodiscard]] RAPT_INLINE Blocks<kTranspose> blocks(int row = 0, int column = 0) const {
    const int lane = ptx::lane_here();
    const bool down = kOrder == Quarters::down_first;
    row += down ? lane % 16 : lane % 8 + lane / 16 * 8;
    return {address_, column, kTile.offset(row, down ? lane / 16 * 8 : lane / 8 % 2 * 8)};
  }

  /// What starts at this place in the first term, and lies within 16 bytes.
  template <class T>
  [[nodiscard]] RAPT_INLINE T at(int row, int column) const {
    return ptx::shared_object<T>(address_ + kTile.offset(row, column));
  }

  /// Writes one term of a warp's fragment.
  template <int kWords>
  RAPT_INLINE void write(const u32 (&pairs)[kWords], int term, int row, int column) const {
    const int lane = ptx::lane_here();
    const u32 first = kTile.offset(row + lane_row(lane), lane_column(lane));
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      ptx::st_shared(
          address_ + term * kTile.bytes() + kTile.moved(first, i % 2 * 8, column + i / 2 * 8),
          pairs[i]);
    }
  }

  [[nodiscard]] RAPT_INLINE float* row_scales() const {
    return &ptx::shared_object<float>(row_scales_);
  }

 private:
  u32 address_;
  u32 row_scales_;
};

/// Waits for the CTA's loads.
RAPT_INLINE void finish_loads() {
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
  __syncthreads();
}

}  // namespace rapt::cuda::portable
