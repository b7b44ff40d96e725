// Adds dS to the gradient of a bias that many sequences or heads share, which saves computing the
// scores again in bias_gradient.cu.
//
// L2 adds floats fastest in whole lines, so `BiasSums` keeps each warp's fragment in register
// order. An SM takes about 500 cycles to send a consumer's terms. Where shared memory has room,
// each warp therefore leaves them in a buffer of its own, and TMA adds them in the background.
#pragma once

#include "cuda/families/hopper/backward/shared.cuh"

namespace rapt::cuda::hopper {

/// A consumer warp has one for each iteration. It does nothing unless the kernel `sums_bias`.
class BiasAdder {
 public:
  RAPT_INLINE BiasAdder(const BiasSums& sums, const IterationInfo& info, int warp, int first_key)
      : sums_(sums), info_(info), warp_(warp), first_key_(first_key) {}

  template <int kCount>
  RAPT_INLINE void add(const float (&ds)[kCount]) {
    if constexpr (kConfig.sums_bias) {
      static_assert(kCount * ptx::kWarpThreads == BiasSums::kFloats);
      u32 bits = 0;
#pragma unroll
      for (const float term : ds) bits |= __float_as_uint(term);
      // Adding zeros would also flush a subnormal sum.
      if (!ptx::any(bits << 1 != 0)) return;
      const bool tiny = ptx::any(info_.order.may_be_tiny()) && are_all_tiny(bits);
      const int lane = ptx::lane_here();
      if (!kConfig.buffers_bias || tiny) {
        float* const mine = fragment() + BiasSums::place(lane, 0);
        return add_atomically<4>(ds, tiny, [&](int i) { return mine + BiasSums::place(0, i); });
      }
      ptx::bulk_wait_group_read();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        ptx::st_shared_v4(buffer() + 4 * BiasSums::place(lane, i), ptx::words_from(ds + i));
      }
      buffered_ = true;
    }
  }

  /// Call it after `add` and a `fence_proxy_async`.
  RAPT_INLINE void send() const {
    if constexpr (kConfig.buffers_bias) {
      if (!buffered_) return;
      in_one_lane([&] {
        ptx::cp_reduce_async_bulk_add(fragment(), buffer(), BiasSums::kBytes);
        ptx::bulk_commit_group();
      });
    }
  }

  /// Before the warp exits.
  static RAPT_INLINE void finish() {
    if constexpr (kConfig.buffers_bias) ptx::bulk_wait_group();
  }

 private:
  [[nodiscard]] RAPT_INLINE float* fragment() const {
    return sums_.fragment(info_.batch, info_.head, first_key_, info_.query);
  }
  [[nodiscard]] RAPT_INLINE u32 buffer() const {
    return Shared().base + kMap.bias_terms + warp_ * BiasSums::kBytes;
  }

  const BiasSums& sums_;
  const IterationInfo& info_;
  int warp_;
  int first_key_;
  bool buffered_ = false;
};

}  // namespace rapt::cuda::hopper
