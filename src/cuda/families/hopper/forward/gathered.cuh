// Tiles of K or V that come by cp.async, a row at a time: from pages of any size, and from fp8.
#pragma once

#include "cuda/families/hopper/forward/shared.cuh"
#include "cuda/kernels/mma_sync/cache_rows.cuh"

namespace rapt::cuda::hopper {

/// One key head of an item.
template <TileShape kTile, int kColumns>
struct Gathered {
  using Threads = portable::RowLoader<kKTile, kGatherWarps * ptx::kWarpThreads>;
  static_assert(!kConfig.gathers() || kTile.span == kKTile.span);
  using Rows = portable::CacheRows<Threads, kConfig.paged>;
  using Tile = portable::Operand<portable::OperandShape{.tile = kTile, .dim = kColumns}>;
  using Element = FloatBits<kConfig.fp8_kv ? Scalar::float8_e4m3 : Scalar::float16>;

  const Strided& cache;
  const Element* origin;

  RAPT_INLINE Gathered(const Source& source, const Item& work_tile)
      : cache(source.layout),
        origin(Rows::template origin<Element>(cache, work_tile.sequence.batch, work_tile.kv_head)) {
  }

  /// Starts the copies. 16-bit ones hand the slot over by themselves.
  RAPT_INLINE void start(const Rows& rows, u32 tile, const Stage& stage) const {
    const Threads threads{ptx::thread_here()};
    rows.addresses(cache, origin).for_each(threads, [&](int pass, const Element* row, bool exists) {
      Tile(tile).load_row(threads, pass, row, exists, 0);
    });
    if constexpr (kConfig.fp8_kv) return ptx::cp_async_commit();
    ptx::cp_async_mbarrier_arrive(stage.full());
    stage.publish();
  }

  /// A tile in fp8 is widened and handed over once the next has been started.
  static RAPT_INLINE void finish(u32 tile, const Stage& stage) {
    if constexpr (!kConfig.fp8_kv) return;
    ptx::cp_async_wait<1>();
    Tile(tile).template widen<kOutType>(Threads{ptx::thread_here()});
    stage.publish();
  }
};

}  // namespace rapt::cuda::hopper
