// A slice's cp.async pipeline of K and V tiles in shared memory.
#pragma once

#include "cuda/families/decode/scheduler.cuh"
#include "cuda/kernels/mma_sync/cache_rows.cuh"
#include "cuda/kernels/ptx/barrier.cuh"

namespace rapt::cuda::decode {

/// Every stage is in flight except the one being read, and page-table entries are fetched one
/// iteration before their loads. Rows outside the split are filled with zeros and not read. Tiles
/// that the block mask marks as empty are neither loaded nor computed.
template <Config kConfig>
class KvPipeline {
 public:
  RAPT_INLINE KvPipeline(const Params& params, const Split& split, Range heads, int kv_head,
                         int slice)
      : params_(params),
        split_(split),
        slice_(slice),
        first_key_(split.keys.begin / kKeys * kKeys + slice * kConfig.slice_keys),
        next_key_(first_key_),
        k_(origin(params.k, kv_head)),
        v_(origin(params.v, kv_head)),
        lookahead_(tile_source<kConfig.scores>(params.scores), split.sequence.batch, heads,
                   split.queries) {}

  /// The first access to global memory. What `meanwhile` loads arrives just after the first stage.
  template <class Meanwhile>
  RAPT_INLINE void prologue(Meanwhile meanwhile) {
    find_rows();
    load(0);
    meanwhile();
#pragma unroll 1
    for (int stage = 1; stage < kAhead; ++stage) load(stage);
  }

  /// The mainloop: calls `iteration(first_key, keys, values)` for each tile of the split.
  template <class Iteration>
  RAPT_INLINE void for_each(Iteration iteration) {
    int stage = 0;
#pragma unroll 1
    for (int key = first_key_; key < split_.keys.end; key += kKeys) {
      const bool has_tile = !kSparse || !ptx::any((empty_stages_ >> stage & 1) != 0);
      if constexpr (kStaggers) {
        // This barrier also shows that every warp has read the previous stage.
        wait_for_stage();
        const int previous = (stage == 0 ? kConfig.stages : stage) - 1;
        const bool late = ptx::warp() / kConfig.column_warps % 2 == 1;
        if (!late) load(previous);
        if (has_tile) iteration(key, keys(stage), values(stage));
        if (late) load(previous);
      } else {
        if (has_tile) {
          wait_for_stage();
          iteration(key, keys(stage), values(stage));
          sync_slice();
        }
        load(stage);
      }
      stage = stage + 1 == kConfig.stages ? 0 : stage + 1;
    }
  }

  /// Among the rows that this thread has loaded.
  [[nodiscard]] RAPT_INLINE bool met_bad_page() const { return met_bad_page_; }

 private:
  static constexpr int kKeys = kConfig.keys();
  static constexpr int kThreads = ptx::kWarpThreads * kConfig.slice_warps();
  /// With eight warps, one group of rows loads before its iteration and the other after. Then one's
  /// softmax overlaps the other's ldmatrix.
  static constexpr bool kStaggers = kConfig.warps() > Config::kFewestWarps;
  /// The tiles that have been requested when an iteration begins, including its own.
  static constexpr int kAhead = kConfig.stages - int{kStaggers};
  static constexpr bool kSparse = TileSource<kConfig.scores>::kSparse;
  using Loader = portable::RowLoader<kConfig.k().tile, kThreads>;
  using Rows = portable::CacheRows<Loader, kConfig.paged>;
  using Element = FloatBits<kConfig.fp8         ? Scalar::float8_e4m3
                            : kConfig.float32() ? Scalar::float32
                                                : Scalar::float16>;

  [[nodiscard]] RAPT_INLINE const Element* origin(const Strided& cache, int kv_head) const {
    const Sequence& sequence = split_.sequence;
    return Rows::template origin<Element>(cache, sequence.batch, kv_head) +
           (kConfig.paged ? 0 : sequence.k_start * cache.row);
  }

  [[nodiscard]] RAPT_INLINE u32 address(int stage) const {
    return ptx::dynamic_shared() + (slice_ * kConfig.stages + stage) * kConfig.stage_bytes();
  }
  [[nodiscard]] RAPT_INLINE auto keys(int stage) const {
    return portable::Operand<kConfig.k()>(address(stage));
  }
  [[nodiscard]] RAPT_INLINE auto values(int stage) const {
    return portable::Operand<kConfig.v()>(address(stage) + kConfig.v_offset());
  }

  RAPT_INLINE void sync_slice() const {
    if constexpr (kConfig.slice_warps() == 1) {
      __syncwarp();
    } else if constexpr (kConfig.slices() == 1) {
      __syncthreads();
    } else {
      ptx::bar_sync(1 + slice_, kThreads);
    }
  }

  RAPT_INLINE void wait_for_stage() const {
    ptx::cp_async_wait<kAhead - 1>();
    sync_slice();
  }

  /// With shared rows there are no registers to keep what follows from the thread's index.
  [[nodiscard]] RAPT_INLINE Loader loader() const {
    return kConfig.shares_rows != 0 ? Loader{ptx::thread_here() % kThreads} : loader_;
  }

  RAPT_INLINE void find_rows() {
    rows_.find(loader(), params_.pages, split_.sequence.batch, next_key_, split_.keys);
    if (next_key_ < split_.keys.end) lookahead_.load(next_key_);
  }

  /// Rows count in 16-bit words here. This is the only cp.async with a hint for L2, and it
  /// compiles to a legal instruction only because of how `RowLoader::address` is written.
  RAPT_INLINE void copy(const auto& tile, const auto& rows) const {
    const Loader own = loader();
    rows.for_each(own, [&](int pass, const Element* row, bool exists) {
      const auto* const words = reinterpret_cast<const u16*>(row);
      if constexpr (kConfig.read_once) {
        tile.load_row(own, pass, words, exists, 0, ptx::EvictFirst{});
      } else {
        tile.load_row(own, pass, words, exists, 0);
      }
    });
  }

  RAPT_INLINE void load(int stage) {
    if (next_key_ < split_.keys.end) {
      met_bad_page_ |= rows_.drop_bad_pages(params_.pages);
      const bool empty = kSparse && ptx::any(lookahead_.empty());
      empty_stages_ = (empty_stages_ & ~(1U << stage)) | u32{empty} << stage;
      const auto key_rows = rows_.addresses(params_.k, k_);
      const auto value_rows = kConfig.shares_rows != 0 ? key_rows : rows_.addresses(params_.v, v_);
      // The next lookup goes ahead of these copies, or it would wait behind them. Only the barrier
      // keeps ptxas 13.0 from moving it back.
      next_key_ += kKeys;
      find_rows();
      if (kConfig.paged || kConfig.scores.mask) __syncwarp();
      if (!empty) {
        copy(keys(stage), key_rows);
        if constexpr (kConfig.shares_rows == 0) copy(values(stage), value_rows);
      }
    }
    ptx::cp_async_commit();
  }

  const Params& params_;
  const Split& split_;
  int slice_;
  int first_key_;
  int next_key_;  ///< Of the next load.
  const Element* k_;
  const Element* v_;
  typename TileSource<kConfig.scores>::Lookahead lookahead_;
  Loader loader_{threadIdx.x % kThreads};
  Rows rows_;
  u32 empty_stages_ = 0;  ///< A bit for each. All warps of a slice agree.
  bool met_bad_page_ = false;
};

}  // namespace rapt::cuda::decode
