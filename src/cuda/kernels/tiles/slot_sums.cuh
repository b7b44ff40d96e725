// Sums a warp's fragment by arbitrary slots, in shared memory, if those lie close together.
//
// Only integers have an atomic add there, so the sums are in fixed point, which also makes their
// order irrelevant. A cell first finds the greatest exponent among its terms, and takes its unit
// from that. So a slot with tiny terms is as accurate as its neighbours: each term is rounded to
// 2^-20 of its cell's largest. Spare cells become copies of the slots, which lanes take in turn.
#pragma once

#include "cuda/kernels/gradient_params.hpp"
#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda {

template <int kCount>
class SlotSums {
 public:
  /// No slot is negative.
  explicit RAPT_INLINE SlotSums(const int (&slots)[kCount]) : slots_(slots) {
    int least = slots[0];
    int greatest = slots[0];
#pragma unroll
    for (const int slot : slots) {
      least = min(least, slot);
      greatest = max(greatest, slot);
    }
    first_ = __reduce_min_sync(ptx::kAllLanes, least);
    const u32 span = __reduce_max_sync(ptx::kAllLanes, greatest) - first_;
    copy_bits_ = kCellBits - (32 - __clz(span | (ptx::kWarpThreads - 1)));
  }

  /// The same in the whole warp.
  [[nodiscard]] RAPT_INLINE bool fits() const { return copy_bits_ >= 0; }

  /// Calls `use(slot, sum)`, also with a sum of 0 for slots that do not exist. A slot with a term
  /// that is not finite gets NaN. `memory` has `LookupSums::kWarpBytes`.
  template <class Use>
  RAPT_INLINE void sum(const float (&values)[kCount], u32 memory, int lane, Use use) const {
    const u32 copies = 1 << copy_bits_;
    __syncwarp();
#pragma unroll
    for (u32 at = 0; at < kSums; at += 16 * ptx::kWarpThreads) {
      ptx::st_shared_v4(memory + at + 16 * lane, {{kLeast, kLeast, kLeast, kLeast}});
      ptx::st_shared_v4(memory + kSums + at + 16 * lane, {});
    }
    __syncwarp();
    add(values, memory + 4 * ((lane & (copies - 1)) - first_ * copies), 4 * copies);
    __syncwarp();

    // Lanes start at different copies, and so in different banks.
    const u32 turn = lane * copies / ptx::kWarpThreads;
#pragma unroll 1
    for (int slot = lane; slot << copy_bits_ < 1 << kCellBits; slot += ptx::kWarpThreads) {
      float total = 0;
#pragma unroll 4
      for (u32 copy = 0; copy < copies; ++copy)
        total += value_of(memory + 4 * (slot * copies + (copy ^ turn)));
      use(i64{first_} + slot, total);
    }
  }

 private:
  static constexpr int kCellBits = 8;
  /// The cells' exponents come first, as in a float's bits, and their sums start at this byte.
  static constexpr u32 kSums = 4 << kCellBits;
  static constexpr u32 kExponent = 0xff << 23;
  /// The unit's exponent is this much less. A term is then at most 2^20 units.
  static constexpr u32 kDigits = 19 << 23;
  static constexpr u32 kLeast = kDigits + (1 << 23);
  static_assert(2 * kSums == LookupSums::kWarpBytes);
  static_assert(kCount * ptx::kWarpThreads <= 1 << 10, "a cell's sum must fit an int");

  /// The lane's cell of slot 0 would be at `cells`.
  RAPT_INLINE void add(const float (&values)[kCount], u32 cells, u32 stride) const {
    // A load cannot pass an atomic add, so several go together.
    constexpr int kTogether = 8;
    constexpr u32 kReciprocal = 254 << 23;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      ptx::red_shared_max(cells + slots_[i] * stride, __float_as_uint(values[i]) & kExponent);
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kCount; first += kTogether) {
      u32 exponents[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i)
        exponents[i] = ptx::ld_shared(cells + slots_[first + i] * stride);
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const float scale = __uint_as_float(kReciprocal + kDigits - exponents[i]);
        ptx::red_shared_add(cells + slots_[first + i] * stride + kSums,
                            __float2int_rn(values[first + i] * scale));
      }
    }
  }

  static RAPT_INLINE float value_of(u32 cell) {
    const u32 exponent = ptx::ld_shared(cell);
    const auto units = static_cast<float>(static_cast<int>(ptx::ld_shared(cell + kSums)));
    return exponent == kExponent ? kNan : units * __uint_as_float(exponent - kDigits);
  }

  const int (&slots_)[kCount];
  int first_;
  int copy_bits_;
};

}  // namespace rapt::cuda
