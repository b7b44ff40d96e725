// The two ways to load a tile of K or V: by TMA, and by cp.async.
#pragma once

#include "cuda/families/hopper/forward/shared.cuh"
#include "cuda/kernels/mma_sync/cache_rows.cuh"

namespace rapt::cuda::hopper {

/// Where the TMA boxes of a tile lie. In a paged cache, lane i looks up the page of box i.
struct Boxes {
  static constexpr int kRows = kConfig.box(kKTile).rows;
  static constexpr int kCount = kKeys / kRows;

  int first;  ///< Within the sequence, or within the page.
  int rows = 0;
  int page = 0;

  RAPT_INLINE Boxes(const PageTable& pages, const Sequence& sequence, int key) : first(key) {
    if constexpr (kConfig.paged) {
      u32 row = key + min(ptx::lane_here(), kCount - 1) * kRows;
      rows = clamp<int>(sequence.k_rows - row, 0, kRows);
      // A box past the end arrives as zeros, whatever its page.
      row = min<u32>(row, sequence.k_rows - 1);
      first = divmod(row, pages.page_size) / kRows * kRows;
      page = static_cast<int>(pages.entry(sequence.batch, row));
    }
  }
};

/// One KV head by TMA, from `column` on: in one box, or in one from each page.
template <TileShape kTile>
class TmaTiles {
 public:
  RAPT_INLINE TmaTiles(const Source& source, const WorkDescriptor& work_tile, int column)
      : source_(source),
        unpaged_(key_rows(source, work_tile.sequence, work_tile.kv_head, kTile.element_bytes)),
        head_(work_tile.kv_head),
        column_(column) {}

  RAPT_INLINE void fill(const Stage& stage, u32 tile, const Boxes& boxes) const {
    if constexpr (!kConfig.paged)
      return hopper::fill<kTile>(stage, tile, unpaged_, boxes.first, column_);
    const MappedRows::Place own =
        MappedRows(source_, kTile.element_bytes, {0, boxes.page}, head_, boxes.first, boxes.rows)
            .place();
    in_one_lane([&] { ptx::mbarrier_arrive_expect_tx(stage.full(), kTile.bytes()); });
#pragma unroll
    for (int box = 0; box < Boxes::kCount; ++box) {
      const MappedRows rows(source_, {ptx::shfl(own.first_row, box), ptx::shfl(own.fine, box),
                                      ptx::shfl(own.coarse, box)});
      in_one_lane([&] {
        rows.load<kTile>(tile + kTile.plain_offset(box * Boxes::kRows, 0), 0, stage.full(),
                         column_);
      });
    }
  }

 private:
  const Source& source_;
  MappedRows unpaged_;
  int head_;
  int column_;
};

/// One KV head by cp.async, a row at a time: from pages of any size, or from an fp8 cache.
template <TileShape kTile, int kColumns>
struct GatheredTiles {
  using Threads = portable::RowLoader<kKTile, kGatherWarps * ptx::kWarpThreads>;
  static_assert(!kConfig.gathers() || kTile.span == kKTile.span);
  using Rows = portable::CacheRows<Threads, kConfig.paged>;
  using Tile = portable::Operand<portable::OperandShape{.tile = kTile, .dim = kColumns}>;
  using Element = FloatBits<kConfig.fp8_kv ? Scalar::float8_e4m3 : Scalar::float16>;

  const Strided& cache;
  const Element* origin;

  RAPT_INLINE GatheredTiles(const Source& source, const WorkDescriptor& work_tile)
      : cache(source.layout),
        origin(Rows::template origin<Element>(cache, work_tile.sequence.batch, work_tile.kv_head)) {
  }

  /// Starts the copies. 16-bit ones complete the full barrier by themselves.
  RAPT_INLINE void start(const Rows& rows, u32 tile, const Stage& stage) const {
    const Threads threads{ptx::thread_here()};
    rows.addresses(cache, origin).for_each(threads, [&](int pass, const Element* row, bool exists) {
      Tile(tile).load_row(threads, pass, row, exists, 0);
    });
    if constexpr (kConfig.fp8_kv) return ptx::cp_async_commit();
    ptx::cp_async_mbarrier_arrive(stage.full());
    stage.publish();
  }

  /// A tile in fp8 is widened and published once the next has been started.
  static RAPT_INLINE void finish(u32 tile, const Stage& stage) {
    if constexpr (!kConfig.fp8_kv) return;
    ptx::cp_async_wait<1>();
    Tile(tile).template widen<kOutType>(Threads{ptx::thread_here()});
    stage.publish();
  }
};

}  // namespace rapt::cuda::hopper
