// Loads tiles from a KV cache, which may be paged and may be in fp8.
#pragma once

#include "cuda/kernels/mma_sync/operand.cuh"
#include "rules/floats.hpp"
#include "rules/pages.hpp"

namespace rapt::cuda::portable {

/// Where the rows of one tile lie. Each lane looks up one of the rows that its warp copies, so a
/// page size of 1 costs no more than any other.
template <class Loader, bool kPaged>
class CacheRows {
 public:
  static constexpr int kLookups =
      ceil_div(Loader::kPasses * Loader::kWarpPassRows, ptx::kWarpThreads);

  /// Looks up the tile that starts at row `first`. Rows outside `wanted` will load as zeros. This
  /// only starts the loads from the page table, so it can be called well ahead.
  RAPT_INLINE void find(const Loader& loader, const PageTable& pages, BatchIndex batch, int first,
                        Range wanted) {
#pragma unroll
    for (int i = 0; i < kLookups; ++i) {
      const int row = loader.row_in_warp(ptx::kWarpThreads * i + loader.lane());
      const bool exists = row < Loader::kRows && wanted.contains(first + row);
      Place& place = places_[i];
      place.row = first + row;
      if constexpr (kPaged) {
        auto index = static_cast<u32>(first + row);
        place.row = divmod(index, pages.page_size);
        // Two separate words, since sign-extending an int32 here would wait for its load.
        const Strided& table = pages.table;
        const bool wide = table.type == Scalar::int64;
        const u32* const entry = table.at<u32>(table.offset(batch, 0, 0, index) << int{wide});
        place.page = exists ? entry[0] : 0;
        place.high = exists && wide ? entry[1] : 0;
      }
      if (!exists) place.row = -1;
    }
  }

  /// Drops the rows whose page is outside the pool. Returns whether this lane had any.
  RAPT_INLINE bool drop_bad_pages(const PageTable& pages) {
    bool any = false;
#pragma unroll
    for (int i = 0; kPaged && i < kLookups; ++i) {
      Place& place = places_[i];
      const bool bad = place.row >= 0 && (place.high != 0 || !pages.holds(place.page));
      if (bad) place.row = -1;
      any |= bad;
    }
    return any;
  }

  /// The base address of one head's rows.
  template <class Element>
  static RAPT_INLINE const Element* origin(const Strided& cache, BatchIndex batch, int head) {
    return cache.at<Element>(cache.offset(kPaged ? BatchIndex{} : batch, head));
  }

  /// The addresses of the rows in one tensor, each in the lane that looked it up.
  template <class Element>
  struct Addresses {
    u64 own[kLookups];
    u32 existing[kLookups];  ///< A bit for each lane.

    /// Calls `copy(pass, address, exists)` for each of this thread's rows.
    template <class Copy>
    RAPT_INLINE void for_each(const Loader& loader, Copy copy) const {
      const int first_lane = loader.lane() / Loader::kRowThreads;
#pragma unroll
      for (int pass = 0; pass < Loader::kPasses; ++pass) {
        const int i = pass * Loader::kWarpPassRows / ptx::kWarpThreads;
        const int ahead = pass * Loader::kWarpPassRows % ptx::kWarpThreads;
        copy(pass, __builtin_bit_cast(const Element*, ptx::shfl(own[i], first_lane + ahead)),
             (existing[i] & 1U << (first_lane + ahead)) != 0);
      }
    }
  };

  template <class Element>
  RAPT_INLINE Addresses<Element> addresses(const Strided& cache, const Element* origin) const {
    Addresses<Element> found;
#pragma unroll
    for (int i = 0; i < kLookups; ++i) {
      const Place& place = places_[i];
      found.own[i] = reinterpret_cast<u64>(origin + place.page * cache.inner +
                                           static_cast<u32>(place.row) * cache.row);
      found.existing[i] = ptx::ballot(place.row >= 0);
    }
    return found;
  }

 private:
  struct Place {
    int row = -1;  ///< Within the page; negative if it does not exist.
    u32 page = 0;
    u32 high = 0;  ///< The upper half of a 64-bit page number.
  };

  Place places_[kLookups];
};

/// `Operand::load`, for an input that may be paged or in fp8. In fp8 it has yet to be widened.
template <int kThreads, bool kPaged, bool kFp8, OperandShape kShape>
RAPT_INLINE void load_cached(const Operand<kShape>& to, const Source& source,
                             const PageTable& pages, const Rows& rows, int column,
                             bool with_row_scales) {
  if constexpr (!kPaged && !kFp8) {
    to.template load<kThreads>(source, rows, column, with_row_scales);
  } else {
    using Loader = RowLoader<kShape.tile, kThreads>;
    using Found = CacheRows<Loader, kPaged>;
    using Element = FloatBits<kFp8 ? Scalar::float8_e4m3 : Scalar::float16>;
    const Loader loader{ptx::thread_here()};
    Found found;
    found.find(loader, pages, rows.batch, rows.start, {rows.start, rows.start + rows.count});
    const auto* const origin =
        Found::template origin<Element>(source.layout, rows.batch, rows.head);
    found.addresses(source.layout, origin + column)
        .for_each(loader, [&](int pass, const Element* row, bool exists) {
          to.load_row(loader, pass, row, exists, column);
        });
    if (kShape.terms > 1 && with_row_scales) {
      const auto* const scales =
          Found::template origin<float>(source.row_scales, rows.batch, rows.head);
      found.addresses(source.row_scales, scales)
          .for_each(loader, [&](int pass, const float* scale, bool exists) {
            to.load_row_scale(loader, pass, scale, exists);
          });
    }
    __syncwarp();
  }
}

}  // namespace rapt::cuda::portable
