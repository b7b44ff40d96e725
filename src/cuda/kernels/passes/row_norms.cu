// Finds the `RowNorms` of fp8 queries and keys, which say where fp8 MMAs are too coarse.
//
// Reading q and k at the speed of memory would add 2% to a long causal call. So this kernel has
// few, large CTAs, and Hopper's forward kernel runs concurrently on the other SMs.

#include "cuda/kernels/passes/head_parts.cuh"
#include "cuda/kernels/ptx/memory.cuh"
#include "rules/floats.hpp"

namespace rapt::cuda {
namespace {

constexpr auto kConfig = RAPT_CONFIG(RowNormsConfig);
constexpr int kLaneVectors = 2;  // Of one row. They share its address, shuffles and limit.
constexpr int kRowLanes = kConfig.vectors > 8 ? 8 : kConfig.vectors > 4 ? 4 : 2;
constexpr int kRowsPerLoad = ptx::kWarpThreads / kRowLanes;
constexpr int kLaneRows = 2;  // In flight.
static_assert(kConfig.vectors <= kRowLanes * kLaneVectors);

/// Within about 3%, except that a subnormal or zero counts as up to 2^-7 more than it is.
RAPT_INLINE float sum_of_squares(const ptx::Words& bytes) {
  u32 sums = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    // In bfloat16's fields and under these exponent bits, a magnitude means 2^-8 of itself.
    const u32 word = bytes.word[i / 2];
    const u32 pair = ((i % 2 == 0 ? word << 4 : word >> 4) & 0x07f007f0U) | 0x38003800U;
    sums = ptx::fma_bf16x2(pair, pair, sums);
  }
  return (ptx::unpack<Scalar::bfloat16>(sums, 0) + ptx::unpack<Scalar::bfloat16>(sums, 1)) *
         0x1p16F;
}

/// How many of the elements are not zero, and are subnormal or under about 2^-5.5 of their row's
/// norm. The product of two such is under 2^-11 |q| |k|, near the last place of the MMA's sums.
RAPT_INLINE u32 count_small(const ptx::Words& bytes, float squared_norm) {
  constexpr u32 kEachByte = 0x01010101U;
  constexpr u32 kTopBits = 0x80808080U;
  // Bits are nearly logarithms: those of x in fp8 are 8 (log2 x + 7), and those of a float32 y,
  // shifted as here, are 4 (log2 y + 127). The 1 rounds up.
  constexpr int kOffset = 8 * 7 - 4 * (127 + 11) + 1;
  const u32 limits = max((__float_as_int(squared_norm) >> 21) + kOffset, 8) * kEachByte;
  u32 flags = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    // Subtracting more than a byte's magnitude borrows its top bit.
    const u32 word = bytes.word[i] | kTopBits;
    flags = (flags >> 1) + ((word - kEachByte) & ~(word - limits) & kTopBits);
  }
  return __popc(flags);
}

/// The `i`th of this lane's vectors. A spare one repeats the row's last, and counts for nothing.
RAPT_INLINE int vector_of(int i) {
  return i * kRowLanes + static_cast<u32>(ptx::lane()) % kRowLanes;
}

/// Of `term(i)` over all vectors of a row. Each of its lanes gets the result.
template <class Term>
RAPT_INLINE float sum_over_row(Term term) {
  float value = 0;
#pragma unroll
  for (int i = 0; i < kLaneVectors; ++i) {
    const float own = term(i);
    if (vector_of(i) < kConfig.vectors) value = i == 0 ? own : value + own;
  }
#pragma unroll
  for (int lanes = 1; lanes < kRowLanes; lanes *= 2) value += ptx::shfl_xor(value, lanes);
  return value;
}

RAPT_INLINE void raise_to(float& largest, float value) {
  // Positive floats are in the order of their bits.
  const int bits = __reduce_max_sync(ptx::kAllLanes, __float_as_int(value));
  if (ptx::lane() == 0) atomicMax(reinterpret_cast<int*>(&largest), bits);
}

/// Raises `largest` to the squared norm of each of the rows, which start at `address(row)`.
template <class Address>
RAPT_INLINE void measure(Range rows, RowNorms::Side& largest, Address address) {
  if (rows.empty()) return;
  // See `RowNorms`. A score's error grows as the root of its number of terms.
  const float vector_weight = 0.375F * __fsqrt_rn(16.0F * kConfig.vectors);
  // A vector counts as 16 times the cube of its share of small elements, which makes little of the
  // scattered ones in Gaussian rows. A count over 12 multiplies the norm by count / 12.
  constexpr float kCubeWeight = 1.0F / (16 * 16 * 12);
  float most = 0;
  float most_in_vector = 0;
  float most_weighted = 0;
#pragma unroll 1
  for (int first = rows.begin; first < rows.end; first += kLaneRows * kRowsPerLoad) {
    ptx::Words bytes[kLaneRows][kLaneVectors];
#pragma unroll
    for (int j = 0; j < kLaneRows; ++j) {
      // Spare lanes repeat the last row.
      const u8* const row =
          address(min(first + j * kRowsPerLoad + ptx::lane() / kRowLanes, rows.end - 1));
#pragma unroll
      for (int i = 0; i < kLaneVectors; ++i) {
        bytes[j][i] = ptx::ld_global_v4(row + 16 * min(vector_of(i), kConfig.vectors - 1));
      }
    }
#pragma unroll
    for (const auto& row : bytes) {
      const float sum = sum_over_row([&](int i) {
        const float part = sum_of_squares(row[i]);
        most_in_vector = fmaxf(most_in_vector, part);
        return part;
      });
      const float cubes = sum_over_row([&](int i) {
        const auto small = static_cast<float>(count_small(row[i], sum));
        return small * small * small;
      });
      most = fmaxf(most, sum);
      most_weighted = fmaxf(most_weighted, sum * cubes * cubes);
    }
  }
  most = fmaxf(most, most_in_vector * vector_weight);
  raise_to(largest.plain, most);
  raise_to(largest.weighted, fmaxf(most, most_weighted * (kCubeWeight * kCubeWeight)));
}

/// Marks the head if its norms so far exceed the limit. Lane 0 calls it after it has raised them.
/// The fences of all warps have one order, so the warp with the last sees the final norms.
RAPT_INLINE void judge(const RowNormsParams& params, RowNorms& norms, BatchIndex batch,
                       int kv_head) {
  const float factor = descale_at(params.descale[0], batch, kv_head) *
                       descale_at(params.descale[1], batch, kv_head) * params.scale;
  __threadfence();
  const volatile RowNorms& shared = norms;
  const RowNorms seen{{shared.q.plain, shared.q.weighted}, {shared.k.plain, shared.k.weighted}, 0};
  if (fabsf(factor * __fsqrt_rn(seen.squared_bound())) > RowNorms::kLimit) {
    atomicMax(&norms.exceeded, 1);
    *params.any_exceeded = 1;
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(RowNormsConfig::kThreads, 1)
    rapt_row_norms(const __grid_constant__ RowNormsParams params) {
  ptx::follow_previous_kernel();
  for_each_part(params.parts, [&](const HeadPart& part) {
    const Sequence& sequence = part.work_tile.sequence;
    const int kv_head = part.kv_head();
    RowNorms& norms = params.norms[part.norms_index()];

    const u8* const q =
        params.q.at<u8>(params.q.offset(sequence.batch, part.work_tile.head, sequence.q_start));
    measure(part.queries(), norms.q, [&](int row) { return q + row * params.q.row; });

    const Range keys = part.share_of(sequence.keys_of_any({0, sequence.q_rows}));
    const u8* const k = params.k.at<u8>(params.k.offset(sequence.batch, kv_head, sequence.k_start));
    measure(keys, norms.k, [&](int row) -> const u8* {
      if (kConfig.paged == 0) return k + row * params.k.row;
      return params.k.at<u8>(
          params.pages.offset(params.k, sequence.batch, kv_head, sequence.k_start + row));
    });
    if (ptx::lane() == 0) judge(params, norms, sequence.batch, kv_head);
    __syncwarp();
  });
}

}  // namespace rapt::cuda
