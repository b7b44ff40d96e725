// The one matrix product that attention is made of, blocked for the vector registers.
//
// C = A B, where a word of A is broadcast and the rows of B and C are vectors. A word is a float,
// or two bfloat16 that are neighbours on the summed axis. A block of C stays in registers for the
// whole sum, and a strip of B stays in the first-level cache for all the rows of A.
#pragma once

#include "cpu/kernels/elements.hpp"
#include "cpu/tiles.hpp"

namespace rapt::cpu::RAPT_ISA {

inline constexpr bool kHasPairs = kIsa == Isa::avx512_bf16;

/// `sum` plus the products of the low halves of `a` and `b`, and of their high halves.
inline Floats add_pair_products(Floats sum, Floats a, Floats b) {
#if RAPT_X86_BITS == 512 && defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, std::bit_cast<__m512bh>(a), std::bit_cast<__m512bh>(b));
#else
  sum += floats_of(bits_of(a) & 0xffff0000U) * floats_of(bits_of(b) & 0xffff0000U);
  return sum + floats_of(bits_of(a) << 16) * floats_of(bits_of(b) << 16);
#endif
}

/// The lanes of `first` and then those of `second`, rounded to bfloat16.
inline Floats join_rounded(Floats first, Floats second) {
#if RAPT_X86_BITS == 512 && defined(__AVX512BF16__)
  return std::bit_cast<Floats>(_mm512_cvtne2ps_pbh(second, first));
#else
  BFloat halves[2 * kLanes];
  store(halves, first);
  store(halves + kLanes, second);
  return read<Floats>(halves);
#endif
}

/// Each lane of `low` paired with the same lane of `high`, rounded to bfloat16.
inline Floats pair_rounded(Floats low, Floats high) {
  const Floats joined = join_rounded(low, high);
#if RAPT_X86_BITS == 512
  const Ints order = lane_numbers() | (lane_numbers() + kLanes) << 16;
  return std::bit_cast<Floats>(
      _mm512_permutexvar_epi16(std::bit_cast<__m512i>(order), std::bit_cast<__m512i>(joined)));
#else
  const auto* halves = reinterpret_cast<const char*>(&joined);
  return floats_of(widen(read<Shorts>(halves)) | widen(read<Shorts>(halves + sizeof(Shorts)))
                                                     << 16);
#endif
}

/// The left operand: word (row, step) is at `data[row * row_pitch + step * step_pitch]`.
struct Broadcast {
  const float* data;
  i64 row_pitch;
  i64 step_pitch;
};

inline Broadcast as_is(Matrix matrix) { return {matrix.data, matrix.pitch, 1}; }
inline Broadcast transposed(Matrix matrix) { return {matrix.data, 1, matrix.pitch}; }

struct Product {
  Broadcast a;
  Matrix b;
  Matrix c;
  int rows = 0;
  int columns = 0;  ///< Computed in whole vectors.
  int depth = 0;    ///< In elements, not words.
  bool pairs = false;
  bool add = false;                ///< Add to C instead of replacing it.
  const float* rescale = nullptr;  ///< With `add`: a factor for each column of the old C.
};

template <bool kPairs, int kRows, int kVectors>
[[gnu::always_inline]] inline void multiply_block(const Product& product, int row, int column) {
  Floats sums[kRows][kVectors] = {};
  const i64 row_pitch = product.a.row_pitch;
  const i64 step_pitch = product.a.step_pitch;
  const i64 b_pitch = product.b.pitch;
  const float* a = product.a.data + row * row_pitch;
  const float* b = product.b.data + column;
  int steps = kPairs ? ceil_div(product.depth, 2) : product.depth;
  do {
    Floats right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Floats left = splat(a[r * row_pitch]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] =
            kPairs ? add_pair_products(sums[r][v], left, right[v]) : sums[r][v] + left * right[v];
      }
    }
    a += step_pitch;
    b += b_pitch;
  } while (--steps > 0);

  const i64 c_pitch = product.c.pitch;
  float* c = product.c[row] + column;
  const bool add = product.add;
  Floats factors[kVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    factors[v] =
        product.rescale != nullptr ? load(product.rescale + column + v * kLanes) : splat(1);
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r, c += c_pitch) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      store(c + v * kLanes, add ? load(c + v * kLanes) * factors[v] + sums[r][v] : sums[r][v]);
    }
  }
}

/// All rows from `row` on, of the `kVectors` vectors that start at `column`.
template <bool kPairs, int kVectors, int kRows = (kVectors == 1 ? 8 : 6)>
[[gnu::noinline]] void multiply_strip(const Product& product, int column, int row = 0) {
  // Eight rows are better taken as 4 + 4 than as 6 + 2, which has too few sums to hide latency.
  for (; product.rows - row >= kRows && (kRows != 6 || product.rows - row != 8); row += kRows) {
    multiply_block<kPairs, kRows, kVectors>(product, row, column);
  }
  if constexpr (kRows > 1) {
    constexpr int kFewer = kRows > 4 ? 4 : 1;
    if (row < product.rows) multiply_strip<kPairs, kVectors, kFewer>(product, column, row);
  }
}

#ifdef __aarch64__
inline constexpr int kStripVectors = 4;
#else
/// Six rows of this many vectors, and the operands, fill the 32 or 16 vector registers.
inline constexpr int kStripVectors = kLanes == 16 ? 4 : 2;
#endif

template <bool kPairs, int kVectors = kStripVectors>
void multiply_strips(const Product& product, int column = 0) {
  for (; product.columns - column > (kVectors - 1) * kLanes; column += kVectors * kLanes) {
    multiply_strip<kPairs, kVectors>(product, column);
  }
  if constexpr (kVectors > 1) multiply_strips<kPairs, kVectors - 1>(product, column);
}

/// `depth` is at least 1.
[[gnu::noinline]] inline void multiply(const Product& product) {
  if (kHasPairs && product.pairs) {
    multiply_strips<kHasPairs>(product);
  } else {
    multiply_strips<false>(product);
  }
}

}  // namespace rapt::cpu::RAPT_ISA
