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
#include "cuda/kernels/tiles/write_gradients.cuh"

namespace rapt::cuda::hopper {

/// A slice of an iteration's dQ. It passes three barriers in order: `ready` (writer to consumer:
/// the buffer may be used), then `handoff().full()` (consumer to writer: the slice is stored), and
/// `handoff().empty()` (writer to the next writer that needs the buffer).
struct DqSlice {
  u32 serial;  ///< Counts all the CTA's slices, `kSlices` for each iteration.

  [[nodiscard]] RAPT_INLINE int index() const { return serial % kSlices; }
  [[nodiscard]] RAPT_INLINE Range columns() const {
    return tile_range(index(), kDqTile.columns).intersect({0, kConfig.head_dim});
  }
  [[nodiscard]] RAPT_INLINE int number(const IterationInfo& info) const {
    return info.number * kSlices + index();
  }
  [[nodiscard]] RAPT_INLINE float* scratch(const GradientSums& sums,
                                           const IterationInfo& info) const {
    return sums.dq.sums + i64{number(info)} * kConfig.dq_slice_floats();
  }

  [[nodiscard]] RAPT_INLINE Stage ready() const { return Shared().ready_pipeline.nth(serial); }
  [[nodiscard]] RAPT_INLINE Stage handoff() const { return Shared().slice_pipeline.nth(serial); }
  [[nodiscard]] RAPT_INLINE u32 buffer() const { return Shared().dq(ready()); }
};

/// The consumer's side, once the slice is `ready`. `barrier` is its own named barrier.
template <int kCount>
RAPT_INLINE void store_dq(DqSlice slice, float (&dq)[kCount], IterationFlags flags, float scale,
                          int barrier) {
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
  write_scaled<kType, kDqTile>(dq, scale, slice.buffer(), thread / ptx::kWarpThreads * kWarpRows);
}

/// The finished sum is dead. Without this, L2 would write it back to memory on eviction.
RAPT_INLINE void discard(const float* sum, int bytes) {
#pragma unroll 1
  for (int at = ptx::lane() * ptx::kLineBytes; at < bytes;
       at += ptx::kWarpThreads * ptx::kLineBytes) {
    ptx::discard(reinterpret_cast<const char*>(sum) + at);
  }
  __syncwarp();
}

/// Adds a buffer to the sum in place of TMA, if its terms are all tiny. Returns whether it did.
RAPT_INLINE bool add_if_tiny(float* sum, u32 buffer, int bytes) {
  constexpr int kWarpBytes = 4 * ptx::kWarpThreads;
  const auto bits = [&](int at) { return ptx::ld_shared(buffer + at + 4 * ptx::lane()); };
#pragma unroll 1
  for (int at = 0; at < bytes; at += kWarpBytes) {
    if (!are_all_tiny(bits(at))) return false;
  }
#pragma unroll 1
  for (int at = 0; at < bytes; at += kWarpBytes) {
    add_keeping_subnormals(sum + at / 4 + ptx::lane(), __uint_as_float(bits(at)));
  }
  // The sum's other users may be TMA.
  ptx::fence_proxy_async_global();
  return true;
}

/// The writer's side.
RAPT_INLINE void write_slice(const BackwardParams& params, DqSlice slice,
                             const IterationInfo& info) {
  constexpr bool kBuffered = kConfig.buffers_dq;
  constexpr int kBuffers = kConfig.kDqBuffers;
  constexpr bool kSharesBuffers = kConfig.writers() > kBuffers;
  const SumOrder order = info.order.uniform();
  int* const counter =
      params.sums.dq.counters + (info.number * kConfig.dq_counters() + slice.index());
  float* const sum = slice.scratch(params.sums, info);
  // The columns past the head's end are not summed.
  const int bytes = kWarpgroupRows * slice.columns().size() * 4;
  const bool loads_sum = kBuffered && order.last() && !order.first();
  const auto wait_for_order = [&] {
    wait_for_count(counter, order.after());
    if (kBuffered && order.after() > 0) ptx::fence_proxy_async_global();
  };

  if (!kBuffered || loads_sum) wait_for_order();
  if (kSharesBuffers && slice.serial >= kBuffers) {
    const Stage earlier = DqSlice{slice.serial - kBuffers}.handoff();
    ptx::mbarrier_wait(earlier.empty(), earlier.phase);
  }
  in_one_lane([&] {
    ptx::mbarrier_arrive_expect_tx(slice.ready().full(), loads_sum ? bytes : 0);
    if (loads_sum) ptx::cp_async_bulk(slice.buffer(), sum, bytes, slice.ready().full());
  });
  if (kBuffered && !loads_sum) wait_for_order();

  const Stage handoff = slice.handoff();
  handoff.wait_until_full();
  const bool added = kBuffered && order.may_be_tiny() && !order.first() && !order.last() &&
                     add_if_tiny(sum, slice.buffer(), bytes);
  in_one_lane([&] {
    if constexpr (kBuffered) {
      ptx::fence_proxy_async();  // On behalf of the consumer, which it would stall.
      if (order.last()) {
        MappedRows(params.dq, 2, info.batch, info.head, info.rows.begin, info.rows.size())
            .store<kDqTile>(slice.buffer(), info.query, slice.columns().begin);
      } else if (order.first()) {
        ptx::cp_async_bulk_store(sum, slice.buffer(), bytes);
      } else if (!added) {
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

/// The loop of one writer warp.
RAPT_INLINE void run_dq_writer(const BackwardParams& params, int writer) {
#pragma unroll 1
  for (u32 serial = writer;; serial += kConfig.writers()) {
    const Stage stage = Shared().info_pipeline.nth(serial / kSlices);
    stage.wait_until_full();
    const IterationInfo info = stage.message<IterationInfo>();
    if (ptx::any(info.flags.bits == 0)) return;
    write_slice(params, {serial}, info);
  }
}

}  // namespace rapt::cuda::hopper
