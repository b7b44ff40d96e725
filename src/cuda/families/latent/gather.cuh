// Finds the rows of a tile of queries or keys, and copies them one by one, by cp.async.
#pragma once

#include "cuda/families/latent/feed.cuh"
#include "cuda/kernels/mma_sync/operand.cuh"

namespace rapt::cuda::hopper::latent {

/// One head of k or v.
template <class Element, bool kPaged>
class CachedHead {
 public:
  RAPT_INLINE CachedHead(const Source& cache, BatchIndex batch, int head)
      : cache_(cache), origin_(cache.layout.offset(kPaged ? BatchIndex{} : batch, head)) {}

  /// For `Gather::start`.
  [[nodiscard]] RAPT_INLINE auto locator(const KeyTile& keys) const {
    return [&, rows = keys.header.rows](int row, bool& exists) {
      const Place place = keys.places[row];
      exists = row < rows;
      return cache_.layout.at<const Element>(start_of(place.page) + place.row * cache_.layout.row);
    };
  }

  [[nodiscard]] RAPT_INLINE MappedRows mapped(const KeyTile& keys) const {
    const Place place = keys.places[0];
    return {cache_, 2, start_of(place.page), static_cast<int>(place.row), keys.header.rows};
  }

 private:
  [[nodiscard]] RAPT_INLINE i64 start_of(u32 page) const {
    return origin_ + (kPaged ? page * cache_.layout.inner : 0);
  }

  const Source& cache_;
  i64 origin_;
};

/// Some columns of 64 rows, which `kThreads` threads copy by cp.async. Rows have `kDim` columns.
template <TileShape kTile, int kDim, int kThreads, class Element = u16>
class Gather {
 public:
  RAPT_INLINE Gather(u32 tile, u32 thread) : tile_(tile), threads_{thread} {}

  /// `locate(row, exists)` returns the address of a row's first column.
  template <class Locate>
  RAPT_INLINE void start(int column, Locate locate) const {
    constexpr int kBytes = sizeof(Element);
    // A batch finds all its rows first, since no load can move past a cp.async.
    constexpr int kBatch = Threads::kPasses <= 6 ? Threads::kPasses : 4;
    static_assert(Threads::kPasses % kBatch == 0);
#pragma unroll 1
    for (int first = 0; kTile.columns > 0 && first < Threads::kPasses; first += kBatch) {
      bool exist[kBatch];
      const u8* rows[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const bool may_be_surplus = kKeys % Threads::kPassRows != 0 && i == kBatch - 1;
        const int row = threads_.row(first + i);
        const Element* const own =
            locate(may_be_surplus ? min(row, kKeys - 1) : row, exist[i]) + threads_.column();
        rows[i] = ptx::computed_once(__builtin_bit_cast(u8*, own));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (kKeys % Threads::kPassRows != 0 && !threads_.has_row(first + i)) continue;
        // The swizzle repeats every 8 rows.
        const u32 to = threads_.address(tile_, i) + first * Threads::kPassRows * kTile.span;
#pragma unroll
        for (int left = 0; left < kTile.columns; left += kTile.panel_columns()) {
          const bool is_whole = column + left + kTile.panel_columns() <= kDim;
          ptx::cp_async_or_zeros<8 * kBytes>(
              to + kTile.plain_offset(0, left), rows[i] + (column + left) * kBytes,
              exist[i] && (is_whole || column + left + threads_.column() < kDim));
        }
      }
    }
    __syncwarp();
  }

  /// Converts fp8 in place, once it has arrived.
  template <Scalar kType>
  RAPT_INLINE void widen() const {
    portable::Operand<portable::OperandShape{.tile = kTile, .dim = kDim}>(tile_)
        .template widen<kType>(threads_);
  }

 private:
  using Threads = portable::RowLoader<kTile, kThreads>;

  u32 tile_;
  Threads threads_;
};

/// Which queries and heads the 64 rows of a CTA are. See `ForwardConfig::head_warps`.
template <int kHeadWarps>
struct TileRows {
  int head;     ///< The first.
  int query;    ///< The first.
  int heads;    ///< From `head` to the end of its group.
  int queries;  ///< From `query` to the end of its sequence.

  /// The same from `row` on.
  [[nodiscard]] RAPT_INLINE TileRows from(u32 row) const {
    const int down = kHeadWarps == 0 ? row : row / (kWarpRows * max(kHeadWarps, 1));
    const int across = kHeadWarps == 0 ? 0 : row % (kWarpRows * max(kHeadWarps, 1));
    return {head + across, query + down, heads - across, queries - down};
  }

  [[nodiscard]] RAPT_INLINE bool exists() const { return heads > 0 && queries > 0; }
  /// Of a warp's rows, as in `RowTargets::rows`.
  [[nodiscard]] RAPT_INLINE int count() const {
    return kHeadWarps == 0 ? queries : queries > 0 ? heads : 0;
  }

  /// For `Gather::start`, in q or a tensor like it.
  [[nodiscard]] RAPT_INLINE auto locator(const Strided& tensor, const Sequence& sequence) const {
    const u16* const origin = tensor.at<u16>(tensor.offset(sequence.batch, 0, sequence.q_start));
    return [&, origin](int row, bool& exists) {
      const TileRows own = from(row);
      exists = own.exists();
      return origin + u32(own.head) * tensor.head + u32(own.query) * tensor.row;
    };
  }
};

/// Starts to bring 64 rows of `kDim` columns into L2. A whole warp calls it.
template <int kDim>
RAPT_INLINE void prefetch_rows(auto locate) {
#pragma unroll 1
  for (int row = ptx::lane_here(); row < kWarpgroupRows; row += ptx::kWarpThreads) {
    bool exists = false;
    const auto* const first = locate(row, exists);
#pragma unroll
    for (int column = 0; exists && column < kDim; column += ptx::kLineBytes / sizeof(*first))
      ptx::prefetch_l2(first + column);
  }
  __syncwarp();
}

/// The stage becomes full once this warp's copies so far have arrived.
RAPT_INLINE void publish_copies(const Stage& stage) {
  ptx::cp_async_mbarrier_arrive(stage.full());
  stage.publish();
}

}  // namespace rapt::cuda::hopper::latent
