// A warp's two products, with K and V in 16 bits or in fp8.
//
// fp8 is widened to float16 on its way from shared memory to the tensor cores, at one instruction
// for two elements. ldmatrix takes each pair of bytes for one word, so the elements reach the wrong
// lanes, but no shuffle is needed to put that right. The order of a sum's terms is free, so Q is
// loaded in the order in which K arrives. So is the order of the output's columns, until the end.
#pragma once

#include "cuda/families/decode/ring.cuh"
#include "cuda/families/decode/row_scores.cuh"
#include "cuda/kernels/ptx/e4m3.cuh"
#include "cuda/kernels/ptx/mma.cuh"
#include "cuda/kernels/tiles/planes.cuh"
#include "rules/floats.hpp"

namespace rapt::cuda::decode {

template <Config kConfig>
class Products {
 public:
  static constexpr bool kFp8 = kConfig.fp8;
  // Without the cast, NVRTC 12.4 and 12.6 take the two arms for different types.
  static constexpr Scalar kElement = kFp8 ? Scalar::float16 : Scalar{kConfig.scores.type};
  static constexpr int kKeys = kConfig.crew_keys;
  static constexpr int kColumns = kConfig.warp_columns(kConfig.value_dim);  ///< Of the output.

  explicit RAPT_INLINE Products(int column_warp) : column_warp_(column_warp) {}

  /// Starts loading one of the lane's two rows of Q. One that does not exist is zeros.
  RAPT_INLINE void load_query(const Strided& q, int half, i64 offset, bool exists) {
    const int column = column_warp_ * 16 * kSteps + ptx::thread_here() % 4 * (kFp8 ? 4 : 2);
    const u8* const from = q.at<u8>((offset + column) * bytes_of(kQuery));
    const auto has = [&](int ahead) {
      constexpr bool kWhole = kConfig.column_warps * 16 * kSteps == kConfig.head_dim;
      return exists && (kWhole || column + ahead < kConfig.head_dim);
    };
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      u32& first = q_[step][half];
      u32& second = q_[step][half + 2];
      first = second = 0;
      if (!has(16 * step)) continue;
      if constexpr (kQuery == Scalar::float8_e4m3) {
        first = reinterpret_cast<const u32*>(from)[4 * step];
      } else if constexpr (kFp8) {
        const uint2 both = reinterpret_cast<const uint2*>(from)[4 * step];
        first = both.x;
        second = both.y;
      } else {
        first = reinterpret_cast<const u32*>(from)[8 * step];
        if (has(16 * step + 8)) second = reinterpret_cast<const u32*>(from)[8 * step + 4];
      }
    }
  }

  /// With an fp8 cache, brings Q to float16. `descale` is that of the products.
  RAPT_INLINE void convert_queries(float descale) {
#pragma unroll
    for (int half = 0; kFp8 && half < 2; ++half) {
      units_[half] = descale;
      if constexpr (kQuery == Scalar::bfloat16) {
        units_[half] *= narrow_range(half);
      } else if constexpr (kQuery == Scalar::float8_e4m3) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          q_[step][half + 2] = ptx::widen_e4m3<kElement>(q_[step][half], 1);
          q_[step][half] = ptx::widen_e4m3<kElement>(q_[step][half], 0);
        }
      }
    }
  }

  RAPT_INLINE void multiply_keys(float (&scores)[kKeys / 2],
                                 const typename Ring<kConfig>::Keys& keys) const {
    const auto blocks =
        keys.template blocks<portable::Quarters::across_first, false>(0, column_warp_ * kKeyWords);
#pragma unroll
    for (int word = 0; word < kKeyWords; word += 16) {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        u32 block[1][4];
        blocks.read(block, key, word);
#pragma unroll
        for (int i = 0; i < 4; i += kFp8 ? 1 : 2) {
          float* const sums = scores + key / 2 + i / 2 * 4;
          if constexpr (kFp8) {
            const u32 right[2] = {widen(block[0][i], 0), widen(block[0][i], 1)};
            ptx::mma<kElement>(sums, q_[word / 8 + i % 2], right);
          } else {
            ptx::mma<kElement>(sums, q_[word / 16], block[0] + i);
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; kFp8 && i < kKeys / 2; ++i) scores[i] *= units_[half_of(i)];
    if constexpr (kConfig.column_warps > 1) sum_over_columns(scores);
  }

  RAPT_INLINE void add_values(float (&out)[kColumns / 2], const u32 (&weights)[kKeys / 4],
                              const typename Ring<kConfig>::Values& values) const {
    const auto blocks =
        values.template blocks<portable::Quarters::down_first, true>(0, column_warp_ * kValueWords);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int word = 0; word < kValueWords; word += 16) {
        u32 block[1][4];
        blocks.read(block, key, word);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          float* const sums = out + (word / 2 + 2 * i) * kConfig.per_word();
          if constexpr (kFp8) {
            // A word has two columns of two keys. The even columns make one product, and the odd
            // ones another.
            const u32 early = ptx::prmt(block[0][i], 0, 0x3120);
            const u32 late = ptx::prmt(block[0][i + 1], 0, 0x3120);
#pragma unroll
            for (int odd = 0; odd < 2; ++odd) {
              const u32 right[2] = {widen(early, odd), widen(late, odd)};
              ptx::mma<kElement>(sums + 4 * odd, weights + key / 4, right);
            }
          } else {
            ptx::mma<kElement>(sums, weights + key / 4, block[0] + i);
          }
        }
      }
    }
  }

  /// Stores the lane's part of one row of the output, in the order of the columns.
  static RAPT_INLINE void store_row(float* row, const float (&out)[kColumns / 2], int half) {
#pragma unroll
    for (int i = 2 * half; i < kColumns / 2; i += kFp8 ? 8 : 4) {
      if constexpr (kFp8) {
        *reinterpret_cast<float4*>(row + i / 8 * 16 + 2 * lane_column()) = {out[i], out[i + 4],
                                                                            out[i + 1], out[i + 5]};
      } else {
        *reinterpret_cast<float2*>(row + column_of(i) + lane_column()) = {out[i], out[i + 1]};
      }
    }
  }

 private:
  static constexpr Scalar kQuery = kConfig.scores.type;
  static constexpr int kKeyWords = kConfig.warp_words(kConfig.head_dim);
  static constexpr int kValueWords = kConfig.warp_words(kConfig.value_dim);
  static constexpr int kSteps = kConfig.warp_columns(kConfig.head_dim) / 16;

  static RAPT_INLINE u32 widen(u32 four, int half) { return ptx::widen_e4m3<kElement>(four, half); }

  /// The warps that share a row add in the same order, and so have the same softmax.
  RAPT_INLINE void sum_over_columns(float (&scores)[kKeys / 2]) const {
    constexpr int kWarps = kConfig.column_warps;
    constexpr u32 kProducts = kConfig.shared_map().products;
    using Fours = float4[kKeys / 8][ptx::kWarpThreads];
    const u32 group = threadIdx.x / (kWarps * ptx::kWarpThreads);
    Fours* const parts =
        &ptx::shared_object<Fours>(ptx::dynamic_shared() + kProducts) + group * kWarps;
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 4) {
      parts[column_warp_][i / 4][ptx::lane()] = {scores[i], scores[i + 1], scores[i + 2],
                                                 scores[i + 3]};
    }
    ptx::bar_sync(1 + group, kWarps * ptx::kWarpThreads);
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 4) {
      float4 sum = parts[0][i / 4][ptx::lane()];
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) {
        const float4 part = parts[warp][i / 4][ptx::lane()];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      scores[i] = sum.x, scores[i + 1] = sum.y, scores[i + 2] = sum.z, scores[i + 3] = sum.w;
    }
  }

  /// bfloat16 has fewer digits than float16 and more range, so a row goes from one to the other
  /// exactly once it is scaled: see tiles/planes.cuh. Returns the factor that undoes that.
  RAPT_INLINE float narrow_range(int half) {
    const auto element = [&](int i, int which) {
      return ptx::unpack<kQuery>(q_[i / 2][half + i % 2 * 2], which);
    };
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      largest = fmaxf(largest, fmaxf(fabsf(element(i, 0)), fabsf(element(i, 1))));
    }
    const RowScale unit = RowScale::of(max_across_row(largest));
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      q_[i / 2][half + i % 2 * 2] =
          ptx::pack<kElement>(element(i, 0) * unit.to_planes, element(i, 1) * unit.to_planes);
    }
    return unit.value / RowScale::kTop;
  }

  int column_warp_;
  u32 q_[kSteps][4];
  float units_[2];
};

}  // namespace rapt::cuda::decode
