// Inputs in shared memory: loading them by cp.async, and reading them as fragments.
#pragma once

#include "cuda/kernels/mma_sync/operand_shape.hpp"
#include "cuda/kernels/ptx/e4m3.cuh"
#include "cuda/kernels/ptx/eviction.cuh"
#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda::portable {

/// From `row` of one head of one sequence.
struct Rows {
  BatchIndex batch;
  int head;
  int start;  ///< In the tensor.
  int count;  ///< That the sequence has left.

  static RAPT_INLINE Rows queries(const Sequence& sequence, int head, int row) {
    return {sequence.batch, head, sequence.q_start + row, sequence.q_rows - row};
  }
  static RAPT_INLINE Rows keys(const Sequence& sequence, int head, int row) {
    return {sequence.batch, head, sequence.k_start + row, sequence.k_rows - row};
  }
};

/// The order in which ldmatrix delivers the four quarters of 16 x 16 elements.
enum class Quarters : u8 { down_first, across_first };

/// Which rows of a tile one of `kThreads` threads copies, and which 16 bytes of each panel.
template <TileShape kTile, int kThreads>
struct RowLoader {
  static constexpr int kRowPieces = kTile.span / 16;
  static constexpr int kRows = kTile.rows;
  static constexpr int kPassRows = kThreads / kRowPieces;
  static constexpr int kWarpPassRows = ptx::kWarpThreads / kRowPieces;
  static constexpr int kPasses = ceil_div(kTile.rows, kPassRows);

  u32 thread;

  [[nodiscard]] RAPT_INLINE int row(int pass) const {
    return pass * kPassRows + thread / kRowPieces;
  }
  [[nodiscard]] RAPT_INLINE int lane() const { return thread % ptx::kWarpThreads; }
  /// Counts through all the rows that this thread's warp copies.
  [[nodiscard]] RAPT_INLINE int row_in_warp(u32 index) const {
    return index / kWarpPassRows * kPassRows + thread / ptx::kWarpThreads * kWarpPassRows +
           index % kWarpPassRows;
  }
  [[nodiscard]] RAPT_INLINE bool has_row(int pass) const {
    return (pass + 1) * kPassRows <= kTile.rows || row(pass) < kTile.rows;
  }
  [[nodiscard]] RAPT_INLINE int column() const { return thread % kRowPieces * 8; }
  /// In the first panel of a tile that starts on 128 bytes. The swizzle repeats every 8 rows.
  ///
  /// Do not write this as `tile + offset`. `tile` is the same in all lanes, and for a cp.async with
  /// such a term and a hint for L2, ptxas 13.0 emits an illegal instruction: see ptx/eviction.cuh.
  /// With the swizzle applied after that sum, only a constant is left to add.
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
  static constexpr int kPlanes = kShape.planes;

  explicit RAPT_INLINE Operand(u32 address)
      : address_(address), units_(address + kShape.units_offset()) {}

  /// For reading from a multiple of 8 rows on.
  [[nodiscard]] RAPT_INLINE Operand from_row(int row) const {
    Operand rest = *this;
    rest.address_ += row * kTile.span;
    rest.units_ += 4 * row;
    return rest;
  }

  /// The block's `kThreads` threads start loading the chunk at `column`. Rows and columns past the
  /// end become zeros.
  template <int kThreads>
  RAPT_INLINE void load(const Source& source, const Rows& rows, int column, bool with_units) const {
    constexpr int kRowPieces = kTile.span / 16;
    constexpr int kPassRows = kThreads / kRowPieces;
    const u32 thread = ptx::thread_here();
    const int row = thread / kRowPieces;
    const int piece = thread % kRowPieces * 8;
    const Strided& layout = source.layout;
    const u16* from =
        layout.at<u16>(layout.offset(rows.batch, rows.head, rows.start + row) + column + piece);
    const u32 to = address_ + kTile.offset(row, piece);
#pragma unroll
    for (int first = 0; first < kTile.rows; first += kPassRows, from += kPassRows * layout.row) {
      if (first + kPassRows > kTile.rows && first + row >= kTile.rows) break;
#pragma unroll
      for (int left = 0; left < kTile.columns; left += kTile.panel_columns()) {
        const bool exists = first < rows.count - row && column + left + piece < kShape.dim;
#pragma unroll
        for (int plane = 0; plane < kPlanes; ++plane) {
          ptx::cp_async_or_zeros<16>(to + plane * kTile.bytes() + kTile.plain_offset(first, left),
                                     from + plane * kShape.dim + left, exists);
        }
      }
    }
    if (kPlanes > 1 && with_units && thread < kTile.rows) {
      const Strided& units = source.units;
      ptx::cp_async_or_zeros<4>(
          units_ + 4 * thread,
          units.at<float>(units.offset(rows.batch, rows.head, rows.start + thread)),
          static_cast<int>(thread) < rows.count);
    }
    __syncwarp();
  }

  /// Starts loading a thread's pieces of one row, whose chunk at `column` is at `from`. Elements of
  /// one byte fill the first half of each piece's place. `policy` is for L2, and optional; with
  /// one, nothing but constants may be added to `RowLoader::address`.
  template <class Loader, class Element, class... Policy>
  RAPT_INLINE void load_row(const Loader& loader, int pass, const Element* from, bool exists,
                            int column, Policy... policy) const {
    if (!loader.has_row(pass)) return;
    const u32 to = loader.address(address_, pass);
    from += loader.column();
#pragma unroll
    for (int left = 0; left < kTile.columns; left += kTile.panel_columns()) {
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        ptx::cp_async_or_zeros<8 * sizeof(Element)>(
            to + plane * kTile.bytes() + kTile.plain_offset(0, left),
            from + plane * kShape.dim + left,
            exists && column + left + loader.column() < kShape.dim, policy...);
      }
    }
  }

  template <class Loader>
  RAPT_INLINE void load_unit(const Loader& loader, int pass, const float* from, bool exists) const {
    if (!loader.has_row(pass) || loader.column() != 0) return;
    ptx::cp_async_or_zeros<4>(units_ + 4 * loader.row(pass), from, exists);
  }

  /// Once pieces in fp8 have landed, the thread that loaded them widens them in place.
  template <Scalar kType, class Loader>
  RAPT_INLINE void widen(const Loader& loader) const {
#pragma unroll 2
    for (int pass = 0; pass < Loader::kPasses && loader.has_row(pass); ++pass) {
#pragma unroll
      for (int left = 0; left < kTile.columns; left += kTile.panel_columns()) {
        const u32 place = loader.address(address_, pass) + kTile.plain_offset(0, left);
        ptx::Words& piece = ptx::shared_object<ptx::Words>(place);
        const u32 fours[2] = {piece.word[0], piece.word[1]};
        ptx::Words wide;
#pragma unroll
        for (int i = 0; i < 4; ++i) wide.word[i] = ptx::widen_e4m3<kType>(fours[i / 2], i % 2);
        piece = wide;
      }
    }
  }

  /// Reads blocks of 16 x 16, counted from a corner that is fixed for the warp.
  template <Quarters kOrder, bool kTranspose>
  class Blocks {
   public:
    RAPT_INLINE Blocks(u32 address, int row, int column) : address_(address), column_(column) {
      const int lane = ptx::lane_here();
      const bool down = kOrder == Quarters::down_first;
      row += down ? lane % 16 : lane % 8 + lane / 16 * 8;
      row_offset_ = kTile.offset(row, down ? lane / 16 * 8 : lane / 8 % 2 * 8);
    }

    RAPT_INLINE void read(u32 (&words)[kPlanes][4], int row, int column) const {
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        const ptx::Words block = ptx::ldmatrix<kTranspose>(
            address_ + plane * kTile.bytes() + kTile.moved(row_offset_, row, column_ + column));
#pragma unroll
        for (int i = 0; i < 4; ++i) words[plane][i] = block.word[i];
      }
    }

    [[nodiscard]] RAPT_INLINE Blocks after(u32 zero) const {
      Blocks same = *this;
      same.row_offset_ |= zero;
      return same;
    }

   private:
    u32 address_;
    int column_;
    u32 row_offset_;
  };

  template <Quarters kOrder, bool kTranspose>
  [[nodiscard]] RAPT_INLINE Blocks<kOrder, kTranspose> blocks(int row = 0, int column = 0) const {
    return {address_, row, column};
  }

  /// Writes one plane of a warp's fragment.
  template <int kWords>
  RAPT_INLINE void write(const u32 (&pairs)[kWords], int plane, int row, int column) const {
    const int lane = ptx::lane_here();
    const u32 first = kTile.offset(row + lane_row(lane), lane_column(lane));
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      ptx::st_shared(
          address_ + plane * kTile.bytes() + kTile.moved(first, i % 2 * 8, column + i / 2 * 8),
          pairs[i]);
    }
  }

  [[nodiscard]] RAPT_INLINE float* units() const { return &ptx::shared_object<float>(units_); }

 private:
  u32 address_;
  u32 units_;
};

/// Waits for the block's loads.
RAPT_INLINE void finish_loads() {
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
  __syncthreads();
}

}  // namespace rapt::cuda::portable
