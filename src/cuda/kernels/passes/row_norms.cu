// Finds the `RowNorms` of fp8 queries and keys, which say where fp8 MMAs are too coarse.
//
// A warp takes a tile of queries, or a part of one, and a like share of the keys that its sequence
// sees. Reading q and k at the speed of memory would add 2% to a long causal call. So this kernel
// has few, large CTAs, and Hopper's forward kernel runs concurrently on the other SMs.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/ptx/memory.cuh"
#include "cuda/kernels/tiles/schedule.cuh"

namespace rapt::cuda {
namespace {

constexpr auto kConfig = RAPT_CONFIG(RowNormsConfig);
constexpr int kRowLanes = kConfig.vectors > 8 ? 16 : kConfig.vectors > 4 ? 8 : 4;
constexpr int kRowsPerLoad = ptx::kWarpThreads / kRowLanes;
constexpr int kLoads = 4;  // In flight, in each lane.
static_assert(kConfig.vectors <= kRowLanes);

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

/// Over the lanes of a row, less the spare ones. Each of them gets the result.
RAPT_INLINE float sum_over_row(float value) {
  if (ptx::lane() % kRowLanes >= kConfig.vectors) value = 0;
#pragma unroll
  for (int lanes = 1; lanes < kRowLanes; lanes *= 2) value += ptx::shfl_xor(value, lanes);
  return value;
}

RAPT_INLINE void raise_to(float& largest, float value) {
  // Positive floats are in the order of their bits.
  const int bits = __reduce_max_sync(ptx::kAllLanes, __float_as_int(value));
  if (ptx::lane() == 0) atomicMax(reinterpret_cast<int*>(&largest), bits);
}

RAPT_INLINE Range part_of(Range rows, u32 part, u32 parts) {
  const u32 size = ceil_div<u32>(rows.size(), parts);
  const int begin = rows.begin + static_cast<int>(min<u64>(u64{part} * size, rows.size()));
  return {begin, begin + min<int>(size, rows.end - begin)};
}

/// Raises `largest` to the squared norm of each of the rows, which start at `address(row)`.
template <class Address>
RAPT_INLINE void measure(Range rows, RowNorms::Side& largest, Address address) {
  if (rows.empty()) return;
  const int vector = ptx::lane() % kRowLanes;
  // See `RowNorms`. A score's error grows as the root of its number of terms.
  const float vector_weight = 0.375F * __fsqrt_rn(16.0F * kConfig.vectors);
  // A vector counts as 16 times the cube of its share of small elements, which makes little of the
  // scattered ones in Gaussian rows. A count over 12 multiplies the norm by count / 12.
  constexpr float kCubeWeight = 1.0F / (16 * 16 * 12);
  float most = 0;
  float most_weighted = 0;
#pragma unroll 1
  for (int first = rows.begin; first < rows.end; first += kLoads * kRowsPerLoad) {
    ptx::Words bytes[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      // Spare lanes repeat the last row, or the last vector.
      const int row = min(first + i * kRowsPerLoad + ptx::lane() / kRowLanes, rows.end - 1);
      bytes[i] = ptx::ld_global_v4(address(row) + 16 * min(vector, kConfig.vectors - 1));
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const float part = sum_of_squares(bytes[i]);
      const float sum = sum_over_row(part);
      most = fmaxf(most, fmaxf(sum, part * vector_weight));
      const auto small = static_cast<float>(count_small(bytes[i], sum));
      const float cubes = sum_over_row(small * small * small);
      most_weighted = fmaxf(most_weighted, sum * cubes * cubes);
    }
  }
  raise_to(largest.plain, most);
  raise_to(largest.weighted, fmaxf(most, most_weighted * (kCubeWeight * kCubeWeight)));
}

}  // namespace

extern "C" __global__ void __launch_bounds__(RowNormsConfig::kThreads, 1)
    rapt_row_norms(const __grid_constant__ RowNormsParams params) {
  ptx::follow_previous_kernel();
  const u32 parts = params.parts;
  const u32 group = params.group;
#pragma unroll 1
  for (u32 index = ptx::warp() * gridDim.x + blockIdx.x;;
       index += RowNormsConfig::kWarps * gridDim.x) {
    WorkTile work_tile;
    if (!find_work_tile(params.schedule, index / parts, work_tile)) return;
    const auto& [sequence, head, tile] = work_tile;
    if (sequence.index < 0) continue;
    const int kv_head = head / group;
    RowNorms& norms = params.norms[sequence.index * (params.schedule.heads / group) + kv_head];

    const Range all_queries{0, sequence.q_rows};
    const Range queries = tile_range(tile, params.tile_rows).intersect(all_queries);
    const u8* const q = params.q.at<u8>(params.q.offset(sequence.batch, head, sequence.q_start));
    measure(part_of(queries, index % parts, parts), norms.q,
            [&](int row) { return q + row * params.q.row; });

    const Range seen = sequence.keys_of_any(all_queries);
    if (seen.empty()) continue;
    const u32 tiles = ceil_div<u32>(sequence.q_rows, params.tile_rows);
    const Range keys = part_of(seen, tile * group + head % group, tiles * group);
    const u8* const k = params.k.at<u8>(params.k.offset(sequence.batch, kv_head, sequence.k_start));
    measure(part_of(keys, index % parts, parts), norms.k, [&](int row) -> const u8* {
      if (kConfig.paged == 0) return k + row * params.k.row;
      return params.k.at<u8>(
          params.pages.offset(params.k, sequence.batch, kv_head, sequence.k_start + row));
    });
  }
}

}  // namespace rapt::cuda
