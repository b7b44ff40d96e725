// The warps that send slices of dQ to global memory, so that consumers never wait for it.
//
// A consumer stores a slice in one of two buffers, as float32 in register order, and TMA adds it to
// the sum. For the last contributor, TMA first loads the sum into the buffer, and then stores the
// finished tile. Where wide heads leave no room for buffers, consumers add from their registers,
// and the writers only wait on the sum's counter and increment it.
//
// Publishing a slice to other CTAs takes half an iteration, hence one more writer than slices.
#pragma once

#include "cuda/families/hopper/backward/shared.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/tiles/write_gradients.cuh"

namespace rapt::cuda::hopper {

/// Slice `index` of the CTA's iteration `count`. It passes three barriers in order: `ready` (writer
/// to consumer: the buffer may be used), then `handoff().full()` (consumer to writer: the slice is
/// stored), and `handoff().empty()` (writer to the next writer that needs the buffer).
template <BackwardConfig kConfig>
class DqSlice {
 public:
  using Shared = BackwardShared<kConfig>;
  static constexpr int kColumns = kConfig.dq_slice_columns();
  static constexpr TileShape kTile = kConfig.dq_tile();
  using Values = float[kColumns / 2];

  /// `serial` counts all the CTA's slices.
  explicit RAPT_INLINE DqSlice(u32 serial) : serial_(serial) {}
  RAPT_INLINE DqSlice(u32 count, int index) : serial_(count * kSlices + index) {}

  [[nodiscard]] RAPT_INLINE u32 count() const { return serial_ / kSlices; }
  [[nodiscard]] RAPT_INLINE int index() const { return serial_ % kSlices; }
  [[nodiscard]] RAPT_INLINE Range columns() const {
    return tile_range(index(), kColumns).intersect({0, kConfig.head_dim});
  }
  [[nodiscard]] RAPT_INLINE int sum(const IterationInfo& info) const {
    return info.number * kSlices + index();
  }
  [[nodiscard]] RAPT_INLINE float* scratch(const GradientSums& sums,
                                           const IterationInfo& info) const {
    return sums.dq.sums + i64{sum(info)} * kConfig.dq_slice_floats();
  }

  [[nodiscard]] RAPT_INLINE Stage ready() const {
    return stage_at(Shared().ready_pipeline, serial_);
  }
  [[nodiscard]] RAPT_INLINE Stage handoff() const {
    return stage_at(Shared().slice_pipeline, serial_);
  }
  [[nodiscard]] RAPT_INLINE u32 buffer() const { return Shared().dq(ready()); }

 private:
  static constexpr u32 kSlices = kConfig.dq_slices();

  u32 serial_;
};

/// The consumer's side, once the slice is `ready`. `barrier` is its own named barrier.
template <BackwardConfig kConfig>
RAPT_INLINE void store_dq(const DqSlice<kConfig>& slice, typename DqSlice<kConfig>::Values& dq,
                          IterationFlags flags, float scale, int barrier) {
  constexpr int kCount = DqSlice<kConfig>::kColumns / 2;
  constexpr int kStride = 4 * ptx::kWarpgroupThreads;
  const u32 thread = ptx::thread_here() % ptx::kWarpgroupThreads;
  const u32 mine = slice.buffer() + thread * 16;
  if (!flags.last()) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      ptx::st_shared_v4(mine + i * kStride, ptx::words_from(dq + i));
    }
    return;
  }

  if (!flags.first()) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const ptx::Words earlier = ptx::ld_shared_v4(mine + i * kStride);
#pragma unroll
      for (int j = 0; j < 4; ++j) dq[i + j] += __uint_as_float(earlier.word[j]);
    }
    ptx::pin(dq);
    ptx::bar_sync(barrier, ptx::kWarpgroupThreads);
  }
  write_scaled<kConfig.scores.type, DqSlice<kConfig>::kTile>(
      dq, scale, slice.buffer(), thread / ptx::kWarpThreads * kWarpRows);
}

template <BackwardConfig kConfig>
class DqWriter {
 public:
  explicit RAPT_INLINE DqWriter(const BackwardParams& params) : params_(params) {}

  /// A whole warp calls it.
  RAPT_INLINE void run(int writer) const {
#pragma unroll 1
    for (u32 serial = writer;; serial += kConfig.writers()) {
      const Slice slice(serial);
      const Stage stage = stage_at(shared_.info_pipeline, slice.count());
      stage.wait_until_full();
      const IterationInfo info = stage.message<IterationInfo>();
      if (ptx::any(info.flags.bits == 0)) return;
      write(serial, info);
    }
  }

 private:
  using Slice = DqSlice<kConfig>;
  static constexpr bool kBuffered = kConfig.buffers_dq;
  static constexpr int kBuffers = BackwardConfig::kDqBuffers;
  static constexpr bool kSharesBuffers = kConfig.writers() > kBuffers;

  RAPT_INLINE void write(u32 serial, const IterationInfo& info) const {
    const Slice slice(serial);
    const SumOrder order = info.order.uniform();
    int* const counter = params_.sums.dq.counters + slice.sum(info);
    float* const sum = slice.scratch(params_.sums, info);
    // The columns past the head's end are not summed.
    const int bytes = kWarpgroupRows * slice.columns().size() * 4;
    const bool loads_sum = kBuffered && order.last() && !order.first();
    const auto wait_for_order = [&] {
      wait_for_count(counter, order.after());
      if (kBuffered && order.after() > 0) ptx::fence_proxy_async_global();
    };

    if (!kBuffered || loads_sum) wait_for_order();
    if (kSharesBuffers && serial >= kBuffers) {
      const Stage earlier = Slice(serial - kBuffers).handoff();
      ptx::mbarrier_wait(earlier.empty(), earlier.phase);
    }
    in_one_lane([&] {
      ptx::mbarrier_arrive_expect_tx(slice.ready().full(), loads_sum ? bytes : 0);
      if (loads_sum) ptx::cp_async_bulk(slice.buffer(), sum, bytes, slice.ready().full());
    });
    if (kBuffered && !loads_sum) wait_for_order();

    const Stage handoff = slice.handoff();
    handoff.wait_until_full();
    in_one_lane([&] {
      if constexpr (kBuffered) {
        ptx::fence_proxy_async();  // On behalf of the consumer, which it would stall.
        if (order.last()) {
          store_result(slice, info);
        } else if (order.first()) {
          ptx::cp_async_bulk_store(sum, slice.buffer(), bytes);
        } else {
          ptx::cp_reduce_async_bulk_add(sum, slice.buffer(), bytes);
        }
        ptx::bulk_commit_group();
        ptx::bulk_wait_group();
      }
      if (kSharesBuffers) ptx::mbarrier_arrive(handoff.empty());
      if (!order.last()) ptx::red_release_add(counter, 1);
    });
    if (order.last() && !order.first()) discard(sum, bytes);
  }

  RAPT_INLINE void store_result(const Slice& slice, const IterationInfo& info) const {
    const MappedRows rows(params_.dq, 2, info.batch, info.head, info.rows.begin, info.rows.size());
    rows.store<Slice::kTile>(slice.buffer(), info.query, slice.columns().begin);
  }

  /// The finished sum is dead. Without this, L2 would write it back to memory on eviction.
  static RAPT_INLINE void discard(const float* sum, int bytes) {
#pragma unroll 1
    for (int at = ptx::lane() * ptx::kLineBytes; at < bytes;
         at += ptx::kWarpThreads * ptx::kLineBytes) {
      ptx::discard(reinterpret_cast<const char*>(sum) + at);
    }
    __syncwarp();
  }

  const BackwardParams& params_;
  BackwardShared<kConfig> shared_;
};

}  // namespace rapt::cuda::hopper
