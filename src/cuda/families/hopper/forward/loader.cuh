// The producer warps that load the bias by TMA, and K and V by TMA or by cp.async.
#pragma once

#include "cuda/families/hopper/forward/scheduler.cuh"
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
struct TmaTiles {
  const Source& source;
  const WorkDescriptor& work_tile;
  int column;
  MappedRows unpaged = key_rows(source, work_tile.sequence, work_tile.kv_head, kTile.element_bytes);
  int head = work_tile.kv_head;

  RAPT_INLINE void fill(const Stage& stage, u32 tile, const Boxes& boxes) const {
    if constexpr (!kConfig.paged)
      return hopper::fill<kTile>(stage, tile, unpaged, boxes.first, column);
    const MappedRows::Place own =
        MappedRows(source, kTile.element_bytes, {0, boxes.page}, head, boxes.first, boxes.rows)
            .place();
    in_one_lane([&] { ptx::mbarrier_arrive_expect_tx(stage.full(), kTile.bytes()); });
#pragma unroll
    for (int box = 0; box < Boxes::kCount; ++box) {
      const MappedRows rows(source, {ptx::shfl(own.first_row, box), ptx::shfl(own.fine, box),
                                     ptx::shfl(own.coarse, box)});
      in_one_lane([&] {
        rows.load<kTile>(tile + kTile.plain_offset(box * Boxes::kRows, 0), 0, stage.full(), column);
      });
    }
  }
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
  const WorkDescriptor& work_tile;
  const Element* origin = Rows::origin<Element>(cache, work_tile.sequence.batch, work_tile.kv_head);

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

class Loader {
 public:
  RAPT_INLINE Loader(const ForwardParams& params, int warp)
      : params_(params), first_warp_(kLoaderWarps == 1 || warp == 0) {}

  RAPT_INLINE void run() {
    shared_.for_each_work_tile([&](const WorkDescriptor& work_tile) {
      if constexpr (kConfig.gathers()) {
        load_by_gather(work_tile);
      } else {
        load_by_tma(work_tile);
      }
    });
  }

 private:
  /// The scheduler is woken when this many iterations remain to be loaded.
  static constexpr int kLookahead = kSparse ? 16 : 8;

  /// Calls `load(k_stage, key)` for each iteration. If this warp loads K, the stage is empty.
  template <class Load>
  RAPT_INLINE void for_each_iteration(const WorkDescriptor& work_tile, Load load) {
    const Range iterations = uniform(work_tile.iterations);
    const int wake_at = max(iterations.end - kLookahead, iterations.begin);
    if (iterations.empty()) wake_scheduler();
    TileIterator<SparseTiles> tiles(params_, work_tile);
    SparseWalk walk(params_.scores.sparse_mask, work_tile);
#pragma unroll 1
    for (int number = iterations.begin; number < iterations.end; ++number) {
      if (number == wake_at) wake_scheduler();
      Iteration iteration{.tile = params_.order.tile_of(number)};
      if constexpr (kWalks) {
        walk.advance();
      } else if constexpr (kSparse) {
        iteration = tiles.next();
      }
      int key = iteration.tile * kKeys;
      const Stage stage = shared_.k_pipeline.next();
      if (!kSeparateVLoader || first_warp_) stage.wait_until_empty();
      if constexpr (kWalks) {
        key = walk.take(stage, first_warp_);
      } else if (kSparse && first_warp_) {
        stage.message<IterationMessage>() = {key, iteration.flags};
      }
      load(stage, key);
      if (kTiledBias && first_warp_) load_bias(work_tile, key);
    }
  }

  RAPT_INLINE void wake_scheduler() const {
    if (first_warp_) ptx::bar_arrive(kWakeSchedulerBarrier, 2 * ptx::kWarpThreads);
  }

  RAPT_INLINE void load_bias(const WorkDescriptor& work_tile, int key) {
    const Stage stage = shared_.bias_pipeline.next_empty();
    in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(stage.full(), kConsumers * kBiasTile.bytes());
#pragma unroll 1
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        const WarpWork& work = work_tile.warps[4 * consumer];
        MappedRows(params_.bias, work.bias)
            .load<kBiasTile>(shared_.bias(stage, consumer), work.row, stage.full(), key);
      }
    });
  }

  RAPT_INLINE void load_by_tma(const WorkDescriptor& work_tile) {
    const TmaTiles<kKTile> keys{params_.k, work_tile, 0};
    const TmaTiles<kVTile> values{params_.v, work_tile, first_column(params_)};
    for_each_iteration(work_tile, [&](const Stage& k_stage, int key) {
      const Boxes boxes(params_.pages, work_tile.sequence, key);
      if (first_warp_) keys.fill(k_stage, shared_.k(k_stage), boxes);
      if (kSeparateVLoader && first_warp_) return;
      const Stage stage = kFp8 ? shared_.raw_pipeline.next() : shared_.v_stage_of(k_stage);
      stage.wait_until_empty();
      values.fill(stage, kFp8 ? shared_.raw_v(stage) : shared_.v(stage), boxes);
    });
  }

  RAPT_INLINE void load_by_gather(const WorkDescriptor& work_tile) {
    using Keys = GatheredTiles<kKTile, kConfig.head_dim>;
    using Values = GatheredTiles<kVTile, kConfig.value_dim>;
    const Keys keys{params_.k.layout, work_tile};
    const Values values{params_.v.layout, work_tile};
    const Sequence& sequence = work_tile.sequence;
    bool values_pending = false;
    const auto finish_values = [&](const Stage& k_stage) {
      if (values_pending) Values::finish(shared_.v(k_stage), shared_.v_stage_of(k_stage));
    };
    for_each_iteration(work_tile, [&](const Stage& k_stage, int key) {
      Keys::Rows rows;
      rows.find({ptx::thread_here()}, params_.pages, sequence.batch, sequence.k_start + key,
                {0, sequence.k_start + sequence.k_rows});
      keys.start(rows, shared_.k(k_stage), k_stage);
      finish_values(shared_.k_pipeline.before(k_stage));
      const Stage v_stage = shared_.v_stage_of(k_stage);
      v_stage.wait_until_empty();
      values.start(rows, shared_.v(v_stage), v_stage);
      Keys::finish(shared_.k(k_stage), k_stage);
      values_pending = true;
    });
    ptx::cp_async_commit();
    finish_values(shared_.k_pipeline.before(shared_.k_pipeline.peek()));
  }

  const ForwardParams& params_;
  bool first_warp_;
  Shared shared_;
};

}  // namespace rapt::cuda::hopper
