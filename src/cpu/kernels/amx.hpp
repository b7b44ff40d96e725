// The product of product.hpp on Intel's matrix unit, whose eight registers hold 16 x 16 words each.
//
// Four hold a block of C, two hold A and two B. A must be stored along its rows. Every extent is
// rounded up to whole registers, so both operands must be padded with zeros on the summed axis, and
// C needs room for 16 rows at a time.
//
// The instructions are spelled out because GCC 12's intrinsics do not say that they touch memory.
#pragma once

#include "cpu/kernels/product.hpp"

namespace rapt::cpu::RAPT_ISA::amx {

inline constexpr int kSide = 16;

#if RAPT_X86_BITS == 512

/// Gives every register its full size. Others who use the unit on this thread have their own sizes.
inline void configure() {
  struct alignas(64) Configuration {
    u8 palette = 1;
    u8 reserved[15] = {};
    u16 row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    u8 rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  };
  static constexpr Configuration kFull;
  asm volatile("ldtilecfg %0" : : "m"(kFull));
}

inline void release() { asm volatile("tilerelease"); }

template <int kTo>
void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTo));
}

template <int kTo>
void load(const float* from, i64 pitch) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(pitch), "i"(kTo) : "memory");
}

template <int kFrom>
void store(float* to, i64 pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(pitch), "i"(kFrom) : "memory");
}

template <int kSum, int kA, int kB>
void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kA), "i"(kB));
}

#else  // The same in software, for RAPT_EMULATE_AVX512. Narrower sets never call these.

inline thread_local float registers[8][kSide][kSide];

inline void configure() {}
inline void release() {}

template <int kTo>
void zero() {
  std::memset(registers[kTo], 0, sizeof registers[kTo]);
}

template <int kTo>
void load(const float* from, i64 pitch) {
  for (int row = 0; row < kSide; ++row) {
    std::memcpy(registers[kTo][row], from + row * pitch, kSide * sizeof(float));
  }
}

template <int kFrom>
void store(float* to, i64 pitch) {
  for (int row = 0; row < kSide; ++row) {
    std::memcpy(to + row * pitch, registers[kFrom][row], kSide * sizeof(float));
  }
}

template <int kSum, int kA, int kB>
[[gnu::noinline]] void multiply_add() {
  for (int row = 0; row < kSide; ++row) {
    auto sum = read<Floats>(registers[kSum][row]);
    for (int step = 0; step < kSide; ++step) {
      sum = add_pair_products(sum, splat(registers[kA][row][step]),
                              read<Floats>(registers[kB][step]));
    }
    write(registers[kSum][row], sum);
  }
}

#endif

/// Calls `body.operator()<kDown, kAcross>()` for each register of a block of C.
template <int kRows, int kColumns, class Body>
[[gnu::always_inline]] inline void for_each_register(Body body) {
  body.template operator()<0, 0>();
  if constexpr (kColumns == 2) body.template operator()<0, 1>();
  if constexpr (kRows == 2) body.template operator()<1, 0>();
  if constexpr (kRows == 2 && kColumns == 2) body.template operator()<1, 1>();
}

/// `kRows` by `kColumns` registers of C, from `row` and `column` on. Register 2 * down + across
/// holds a sum, 4 + down a part of A, and 6 + across a part of B.
template <int kRows, int kColumns>
struct RegisterBlock {
  int row = 0;
  int column = 0;

  /// Returns the steps that the block needs.
  template <bool kSkipHidden>
  [[gnu::always_inline]] Range start(const Product& product) const {
    const Matrix c{product.c[row] + column, product.c.pitch};
    const bool add = product.add;
    for_each_register<kRows, kColumns>([&]<int kDown, int kAcross> {
      if (add) {
        load<2 * kDown + kAcross>(c[kDown * kSide] + kAcross * kSide, c.pitch);
      } else {
        zero<2 * kDown + kAcross>();
      }
    });
    if (!kSkipHidden) return Range{0, product.depth}.tiles(2 * kSide);
    return product.steps({row, row + kRows * kSide}, {column, column + kColumns * kSide},
                         2 * kSide);
  }

  [[gnu::always_inline]] void add_step(const Product& product, int step) const {
    const i64 a_pitch = product.a.row_pitch;
    const i64 b_pitch = product.b.pitch;
    const float* a = product.a.data + row * a_pitch + step * kSide;
    const float* b = product.b[step * kSide] + column;
    for_each_register<kRows, kColumns>([&]<int kDown, int kAcross> {
      if constexpr (kAcross == 0) load<4 + kDown>(a + kDown * kSide * a_pitch, a_pitch);
      if constexpr (kDown == 0) load<6 + kAcross>(b + kAcross * kSide, b_pitch);
      multiply_add<2 * kDown + kAcross, 4 + kDown, 6 + kAcross>();
    });
  }

  [[gnu::always_inline]] void finish(const Product& product) const {
    const Matrix c{product.c[row] + column, product.c.pitch};
    for_each_register<kRows, kColumns>([&]<int kDown, int kAcross> {
      store<2 * kDown + kAcross>(c[kDown * kSide] + kAcross * kSide, c.pitch);
    });
  }
};

template <int kRows, int kColumns>
[[gnu::flatten]] void multiply_block(const Product& product, int row, int column) {
  const RegisterBlock<kRows, kColumns> block{row, column};
  const Range steps = block.template start<true>(product);
  for (int step = steps.begin; step < steps.end; ++step) block.add_step(product, step);
  block.finish(product);
  product.prefetcher->step();
}

template <int kColumns>
void multiply_strip(const Product& product, int column) {
  int row = 0;
  for (; product.rows - row > kSide; row += 2 * kSide) {
    multiply_block<2, kColumns>(product, row, column);
  }
  if (row < product.rows) multiply_block<1, kColumns>(product, row, column);
}

inline void multiply(const Product& product) {
  int column = 0;
  for (; product.columns - column > kSide; column += 2 * kSide) multiply_strip<2>(product, column);
  if (column < product.columns) multiply_strip<1>(product, column);
}

/// Up to two products that run in order, a few instructions at a time, in the midst of vector code.
/// The two kinds of unit then work side by side. A and C need room for 32 rows at a time.
class Background {
 public:
  void add(const Product& product) { products_[count_++] = product; }

  /// Calls nothing, so that the loop around it keeps its vectors in registers.
  [[gnu::always_inline]] void step() {
    if (next_ == count_) return;
    const Product& product = products_[next_];
    if (!std::exchange(started_, true)) steps_ = block_.start<false>(product);
    if (!steps_.empty()) return block_.add_step(product, steps_.begin++);
    block_.finish(product);
    started_ = false;
    block_.row += 2 * kSide;
    if (block_.row < product.rows) return;
    block_.row = 0;
    block_.column += 2 * kSide;
    if (block_.column < product.columns) return;
    block_.column = 0;
    ++next_;
  }

  [[gnu::noinline, gnu::flatten]] void complete() {
    while (next_ < count_) step();
    next_ = count_ = 0;
  }

 private:
  Product products_[2];
  int count_ = 0;
  int next_ = 0;
  RegisterBlock<2, 2> block_;
  Range steps_;
  bool started_ = false;
};

}  // namespace rapt::cpu::RAPT_ISA::amx
