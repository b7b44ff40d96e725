// Streams a crew's keys and values through its part of shared memory.
#pragma once

#include "cuda/families/decode/shares.cuh"
#include "cuda/kernels/mma_sync/cache_rows.cuh"
#include "cuda/kernels/mma_sync/operand.cuh"
#include "cuda/kernels/ptx/barrier.cuh"

namespace rapt::cuda::decode {

/// Every stage is in flight except while it is being read, and pages are looked up one step before
/// that. Rows that are not the piece's, and steps that a mask hides wholly, become zeros unread.
template <Config kConfig>
class Ring {
 public:
  using Keys = portable::Operand<kConfig.k()>;
  using Values = portable::Operand<kConfig.v()>;

  RAPT_INLINE Ring(const Params& params, const Piece& piece, Range heads, int kv_head, int crew)
      : params_(params),
        piece_(piece),
        crew_(crew),
        first_(piece.keys.begin / kStep * kStep + crew * kConfig.crew_keys),
        next_(first_),
        k_(origin(params.k, kv_head)),
        v_(origin(params.v, kv_head)) {
    if constexpr (kConfig.scores.mask) {
      const Strided& cells = params.scores.mask_cells;
      const Range lines = piece.queries.tiles(MaskBits::kCellSide);
      if ((cells.head == 0 || heads.size() == 1) && lines.size() == 1) {
        cells_ = cells.at<u8>(cells.offset(piece.sequence.batch, heads.begin, lines.begin));
      }
    }
  }

  /// The first to read memory. What `meanwhile` loads arrives right behind the first stage.
  template <class Meanwhile>
  RAPT_INLINE void fill(Meanwhile meanwhile) {
    find_rows();
    load(0);
    meanwhile();
#pragma unroll 1
    for (int stage = 1; stage < kConfig.stages; ++stage) load(stage);
  }

  /// Calls `step(first_key, keys, values)` until the piece's keys are done.
  template <class Step>
  RAPT_INLINE void for_each(Step step) {
    int stage = 0;
#pragma unroll 1
    for (int key = first_; key < piece_.keys.end; key += kStep) {
      ptx::cp_async_wait<kConfig.stages - 1>();
      sync_crew();
      step(key, keys(stage), values(stage));
      sync_crew();
      load(stage);
      stage = stage + 1 == kConfig.stages ? 0 : stage + 1;
    }
  }

  /// Among the rows that this thread has loaded.
  [[nodiscard]] RAPT_INLINE bool met_bad_page() const { return met_bad_page_; }

 private:
  static constexpr int kStep = kConfig.keys();
  static constexpr int kThreads = ptx::kWarpThreads * kConfig.crew_warps();
  using Loader = portable::RowLoader<kConfig.k().tile, kThreads>;
  using Rows = portable::CacheRows<Loader, kConfig.paged>;
  using Element = FloatBits<kConfig.fp8 ? Scalar::float8_e4m3 : Scalar::float16>;

  [[nodiscard]] RAPT_INLINE const Element* origin(const Strided& cache, int kv_head) const {
    const Sequence& sequence = piece_.sequence;
    return Rows::template origin<Element>(cache, sequence.batch, kv_head) +
           (kConfig.paged ? 0 : sequence.k_start * cache.row);
  }

  [[nodiscard]] RAPT_INLINE u32 address(int stage) const {
    return ptx::dynamic_shared() + (crew_ * kConfig.stages + stage) * kConfig.stage_bytes();
  }
  [[nodiscard]] RAPT_INLINE Keys keys(int stage) const { return Keys(address(stage)); }
  [[nodiscard]] RAPT_INLINE Values values(int stage) const {
    return Values(address(stage) + kConfig.k().bytes());
  }

  RAPT_INLINE void sync_crew() const {
    if constexpr (kConfig.crew_warps() == 1) {
      __syncwarp();
    } else if constexpr (kConfig.crews() == 1) {
      __syncthreads();
    } else {
      ptx::bar_sync(1 + crew_, kThreads);
    }
  }

  RAPT_INLINE void find_rows() {
    rows_.find(loader_, params_.pages, piece_.sequence.batch, next_, piece_.keys);
    if (kConfig.scores.mask && cells_ != nullptr && next_ < piece_.keys.end) {
      cell_ = cells_[next_ / MaskBits::kCellSide * params_.scores.mask_cells.column];
    }
  }

  /// Two fp8 elements count as one here. This is the only cp.async with a hint for L2, and it
  /// compiles to a legal instruction only because of how `RowLoader::address` is written.
  template <class Tile, class Addresses>
  RAPT_INLINE void copy(const Tile& tile, const Addresses& rows) const {
    rows.for_each(loader_, [&](int pass, const Element* row, bool exists) {
      const auto* const words = reinterpret_cast<const u16*>(row);
      if constexpr (kConfig.read_once) {
        tile.load_row(loader_, pass, words, exists, 0, ptx::EvictFirst{});
      } else {
        tile.load_row(loader_, pass, words, exists, 0);
      }
    });
  }

  RAPT_INLINE void load(int stage) {
    if (next_ < piece_.keys.end) {
      met_bad_page_ |= rows_.drop_bad_pages(params_.pages);
      if ((cell_ & kAnyVisible) == 0) rows_.drop_all();
      const auto key_rows = rows_.addresses(params_.k, k_);
      const auto value_rows = rows_.addresses(params_.v, v_);
      // The next lookup goes ahead of these copies, or it would wait behind them. Only the barrier
      // keeps ptxas 13.0 from moving it back.
      next_ += kStep;
      find_rows();
      if (kConfig.paged || kConfig.scores.mask) __syncwarp();
      copy(keys(stage), key_rows);
      copy(values(stage), value_rows);
    }
    ptx::cp_async_commit();
  }

  const Params& params_;
  const Piece& piece_;
  int crew_;
  int first_;
  int next_;  ///< The first key of the next load.
  const Element* k_;
  const Element* v_;
  Loader loader_{threadIdx.x % kThreads};
  Rows rows_;
  const u8* cells_ = nullptr;  ///< Of the mask, if the same serve all the block's rows.
  u32 cell_ = kAnyVisible;     ///< That of the next load.
  bool met_bad_page_ = false;
};

}  // namespace rapt::cuda::decode
