// A warp's two GEMMs, S = Q K^T and O += P V, with K and V in 16 bits or in fp8.
//
// fp8 is widened to float16 between shared memory and the MMA, at one instruction for two elements.
// ldmatrix treats each pair of bytes as one element, so the elements reach the wrong lanes. No
// shuffle is needed to correct that: Q is loaded with the same permutation of its columns as K, and
// the output's columns stay permuted until `store_row`.
#pragma once

#include "cuda/families/decode/config.hpp"
#include "cuda/kernels/mma_sync/operand.cuh"
#include "cuda/kernels/ptx/barrier.cuh"
#include "cuda/kernels/ptx/mma.cuh"
#include "cuda/kernels/tiles/hi_lo.cuh"
#include "cuda/kernels/tiles/softmax.cuh"

namespace rapt::cuda::decode {

/// Sums S over the warps that divide a row's columns. All add in the same order, and so get the
/// same softmax.
template <Config kConfig>
RAPT_INLINE void sum_over_columns(float (&scores)[kConfig.slice_keys / 2], int column_warp) {
  constexpr int kKeys = kConfig.slice_keys;
  constexpr int kWarps = kConfig.column_warps;
  constexpr u32 kPartialScores = kConfig.shared_map().partial_scores;
  using Fours = float4[kKeys / 8][ptx::kWarpThreads];
  const u32 group = threadIdx.x / (kWarps * ptx::kWarpThreads);
  Fours* const partials =
      &ptx::shared_object<Fours>(ptx::dynamic_shared() + kPartialScores) + group * kWarps;
#pragma unroll
  for (int i = 0; i < kKeys / 2; i += 4) {
    partials[column_warp][i / 4][ptx::lane()] = {scores[i], scores[i + 1], scores[i + 2],
                                                 scores[i + 3]};
  }
  ptx::bar_sync(1 + group, kWarps * ptx::kWarpThreads);
#pragma unroll
  for (int i = 0; i < kKeys / 2; i += 4) {
    float4 sum = partials[0][i / 4][ptx::lane()];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      const float4 partial = partials[warp][i / 4][ptx::lane()];
      sum = {sum.x + partial.x, sum.y + partial.y, sum.z + partial.z, sum.w + partial.w};
    }
    scores[i] = sum.x, scores[i + 1] = sum.y, scores[i + 2] = sum.z, scores[i + 3] = sum.w;
  }
}

template <Config kConfig>
class Gemms {
 public:
  static constexpr bool kFp8 = kConfig.fp8;
  // Without the cast, NVRTC 12.4 and 12.6 take the two arms for different types.
  static constexpr Scalar kElement = kFp8 ? Scalar::float16 : Scalar{kConfig.scores.type};
  static constexpr int kKeys = kConfig.slice_keys;
  static constexpr int kColumns = kConfig.warp_columns(kConfig.value_dim);  ///< Of the output.
  using Output = float[kColumns / 2];

  explicit RAPT_INLINE Gemms(int column_warp) : column_warp_(column_warp) {}

  /// Starts loading one of the lane's two rows of Q. One that does not exist is zeros.
  RAPT_INLINE void load_query(const Strided& q, int half, i64 offset, bool exists) {
    const int column = column_warp_ * 16 * kKBlocks + ptx::thread_here() % 4 * (kFp8 ? 4 : 2);
    const u8* const from = q.at<u8>((offset + column) * bytes_of(kQuery));
    const auto has = [&](int ahead) {
      constexpr bool kUnpadded = kConfig.column_warps * 16 * kKBlocks == kConfig.head_dim;
      return exists && (kUnpadded || column + ahead < kConfig.head_dim);
    };
#pragma unroll
    for (int k_block = 0; k_block < kKBlocks; ++k_block) {
      u32& first = q_[k_block][half];
      u32& second = q_[k_block][half + 2];
      first = second = 0;
      if (!has(16 * k_block)) continue;
      if constexpr (kQuery == Scalar::float8_e4m3) {
        first = reinterpret_cast<const u32*>(from)[4 * k_block];
      } else if constexpr (kFp8) {
        const uint2 both = reinterpret_cast<const uint2*>(from)[4 * k_block];
        first = both.x;
        second = both.y;
      } else {
        first = reinterpret_cast<const u32*>(from)[8 * k_block];
        if (has(16 * k_block + 8)) second = reinterpret_cast<const u32*>(from)[8 * k_block + 4];
      }
    }
  }

  /// With an fp8 cache, converts Q to float16. `descale` is the product of Q's and K's.
  RAPT_INLINE void convert_queries(float descale) {
#pragma unroll
    for (int half = 0; kFp8 && half < 2; ++half) {
      row_scales_[half] = descale;
      if constexpr (kQuery == Scalar::bfloat16) {
        row_scales_[half] *= rescale_to_float16(half);
      } else if constexpr (kQuery == Scalar::float8_e4m3) {
#pragma unroll
        for (int k_block = 0; k_block < kKBlocks; ++k_block) {
          q_[k_block][half + 2] = widen(q_[k_block][half], 1);
          q_[k_block][half] = widen(q_[k_block][half], 0);
        }
      }
    }
  }

  RAPT_INLINE void gemm_qk(float (&scores)[kKeys / 2], const auto& keys) const {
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
    for (int i = 0; kFp8 && i < kKeys / 2; ++i) scores[i] *= row_scales_[half_of(i)];
    if constexpr (kConfig.column_warps > 1) sum_over_columns<kConfig>(scores, column_warp_);
  }

  /// Turns the scores into probabilities, and adds their P V to `out`.
  RAPT_INLINE void softmax_and_pv(Output& out, float (&scores)[kKeys / 2],
                                  OnlineSoftmax<kElement>& softmax, float scale_log2, auto drop,
                                  const auto& values) const {
    u32 probabilities[kKeys / 4];
    softmax.next_tile(scores, probabilities, out, scale_log2);
    drop(probabilities);
    gemm_pv(out, probabilities, values);
  }

  RAPT_INLINE void gemm_pv(float (&out)[kColumns / 2], const u32 (&probabilities)[kKeys / 4],
                           const auto& values) const {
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
          float* const sums = out + (word / 2 + 2 * i) * (kFp8 ? 2 : 1);
          if constexpr (kFp8) {
            // A register holds two columns of two keys. The even columns go to one MMA, and the odd
            // ones to another.
            const u32 first_keys = ptx::prmt(block[0][i], 0, 0x3120);
            const u32 second_keys = ptx::prmt(block[0][i + 1], 0, 0x3120);
#pragma unroll
            for (int odd = 0; odd < 2; ++odd) {
              const u32 right[2] = {widen(first_keys, odd), widen(second_keys, odd)};
              ptx::mma<kElement>(sums + 4 * odd, probabilities + key / 4, right);
            }
          } else {
            ptx::mma<kElement>(sums, probabilities + key / 4, block[0] + i);
          }
        }
      }
    }
  }

  /// Stores the lane's part of one row of the output, times `factor`, in the order of the columns.
  static RAPT_INLINE void store_row(float* row, const float (&out)[kColumns / 2], int half,
                                    float factor) {
    const auto at = [&](int i) { return out[i] * factor; };
#pragma unroll
    for (int i = 2 * half; i < kColumns / 2; i += kFp8 ? 8 : 4) {
      if constexpr (kFp8) {
        *reinterpret_cast<float4*>(row + i / 8 * 16 + 2 * lane_column()) = {at(i), at(i + 4),
                                                                            at(i + 1), at(i + 5)};
      } else {
        *reinterpret_cast<float2*>(row + column_of(i) + lane_column()) = {at(i), at(i + 1)};
      }
    }
  }

 private:
  static constexpr Scalar kQuery = kConfig.scores.type;
  static constexpr int kKeyWords = kConfig.warp_words(kConfig.head_dim);
  static constexpr int kValueWords = kConfig.warp_words(kConfig.value_dim);
  static constexpr int kKBlocks = kConfig.warp_columns(kConfig.head_dim) / 16;

  static RAPT_INLINE u32 widen(u32 four, int half) { return ptx::widen_e4m3<kElement>(four, half); }

  /// bfloat16 has fewer digits than float16 and more range, so a row converts exactly once it is
  /// multiplied by a row scale: see `RowScale`. Returns the factor that undoes that.
  RAPT_INLINE float rescale_to_float16(int half) {
    const auto element = [&](int i, int which) {
      return ptx::unpack<kQuery>(q_[i / 2][half + i % 2 * 2], which);
    };
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 2 * kKBlocks; ++i) {
      largest = fmaxf(largest, fmaxf(fabsf(element(i, 0)), fabsf(element(i, 1))));
    }
    const RowScale scale = RowScale::of(max_across_row(largest));
#pragma unroll
    for (int i = 0; i < 2 * kKBlocks; ++i) {
      q_[i / 2][half + i % 2 * 2] =
          ptx::pack<kElement>(element(i, 0) * scale.multiplier, element(i, 1) * scale.multiplier);
    }
    return scale.value / RowScale::kTop;
  }

  int column_warp_;
  u32 q_[kKBlocks][4];
  float row_scales_[2];
};

}  // namespace rapt::cuda::decode
