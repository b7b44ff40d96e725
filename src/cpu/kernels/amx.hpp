// The GEMM of gemm.hpp on Intel's AMX, whose eight tile registers hold 16 x 16 words each.
//
// Four hold a block of C, two hold A and two B. A must be row-major. Every extent is rounded up to
// whole registers, so both operands must be padded with zeros on the reduction axis, and C needs
// room for 16 rows at a time.
//
// The instructions are spelled out because GCC 12's intrinsics do not say that they touch memory.
#pragma once

#include "cpu/kernels/gemm.hpp"

namespace rapt::cpu::RAPT_ISA::amx {

inline constexpr int kSide = 16;

#if RAPT_X86_BITS == 512

/// Gives every register its full size. Other users of AMX on this thread set their own sizes.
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

  /// Loads or clears the accumulators, and returns the steps of the reduction that they need.
  template <bool kSkipMasked>
  [[gnu::always_inline]] Range start(const Gemm& gemm) const {
    const Matrix c{gemm.c[row] + column, gemm.c.pitch};
    const bool add = gemm.add;
    for_each_register<kRows, kColumns>([&]<int kDown, int kAcross> {
      if (add) {
        load<2 * kDown + kAcross>(c[kDown * kSide] + kAcross * kSide, c.pitch);
      } else {
        zero<2 * kDown + kAcross>();
      }
    });
    if (!kSkipMasked) return Range{0, gemm.depth}.tiles(2 * kSide);
    return gemm.steps({row, row + kRows * kSide}, {column, column + kColumns * kSide}, 2 * kSide);
  }

  [[gnu::always_inline]] void add_step(const Gemm& gemm, int step) const {
    const i64 a_pitch = gemm.a.row_pitch;
    const i64 b_pitch = gemm.b.pitch;
    const float* a = gemm.a.data + row * a_pitch + step * kSide;
    const float* b = gemm.b[step * kSide] + column;
    for_each_register<kRows, kColumns>([&]<int kDown, int kAcross> {
      if constexpr (kAcross == 0) load<4 + kDown>(a + kDown * kSide * a_pitch, a_pitch);
      if constexpr (kDown == 0) load<6 + kAcross>(b + kAcross * kSide, b_pitch);
      multiply_add<2 * kDown + kAcross, 4 + kDown, 6 + kAcross>();
    });
  }

  [[gnu::always_inline]] void finish(const Gemm& gemm) const {
    const Matrix c{gemm.c[row] + column, gemm.c.pitch};
    for_each_register<kRows, kColumns>([&]<int kDown, int kAcross> {
      store<2 * kDown + kAcross>(c[kDown * kSide] + kAcross * kSide, c.pitch);
    });
  }
};

template <int kRows, int kColumns>
[[gnu::flatten]] void multiply_block(const Gemm& gemm, int row, int column) {
  const RegisterBlock<kRows, kColumns> block{row, column};
  const Range steps = block.template start<true>(gemm);
  for (int step = steps.begin; step < steps.end; ++step) block.add_step(gemm, step);
  block.finish(gemm);
  gemm.prefetcher->step();
}

template <int kColumns>
void multiply_strip(const Gemm& gemm, int column) {
  int row = 0;
  for (; gemm.rows - row > kSide; row += 2 * kSide) {
    multiply_block<2, kColumns>(gemm, row, column);
  }
  if (row < gemm.rows) multiply_block<1, kColumns>(gemm, row, column);
}

inline void multiply(const Gemm& gemm) {
  int column = 0;
  for (; gemm.columns - column > kSide; column += 2 * kSide) multiply_strip<2>(gemm, column);
  if (column < gemm.columns) multiply_strip<1>(gemm, column);
}

/// Up to two GEMMs that are issued in order, a few instructions at a time, from within vector code,
/// so that AMX and the vector instructions overlap. A and C need room for 32 rows at a time.
class Queue {
 public:
  void add(const Gemm& gemm) { gemms_[count_++] = gemm; }

  /// Calls nothing, so that the loop around it keeps its vectors in registers.
  [[gnu::always_inline]] void step() {
    if (next_ == count_) return;
    const Gemm& gemm = gemms_[next_];
    if (!std::exchange(started_, true)) steps_ = block_.start<false>(gemm);
    if (!steps_.empty()) return block_.add_step(gemm, steps_.begin++);
    block_.finish(gemm);
    started_ = false;
    block_.row += 2 * kSide;
    if (block_.row < gemm.rows) return;
    block_.row = 0;
    block_.column += 2 * kSide;
    if (block_.column < gemm.columns) return;
    block_.column = 0;
    ++next_;
  }

  [[gnu::noinline, gnu::flatten]] void complete() {
    while (next_ < count_) step();
    next_ = count_ = 0;
  }

 private:
  Gemm gemms_[2];
  int count_ = 0;
  int next_ = 0;
  RegisterBlock<2, 2> block_;
  Range steps_;
  bool started_ = false;
};

}  // namespace rapt::cpu::RAPT_ISA::amx
