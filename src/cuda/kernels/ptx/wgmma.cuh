// Hopper's warpgroup MMA: 64 x N x 16 (in fp8, x 32), for every N that is a multiple of 8.
//
// The order of use is: `wgmma_fence`, the MMAs, `wgmma_commit`, and later `wgmma_wait`. Until the
// wait, no other instruction may touch the accumulators or the registers that hold A, and ptxas
// serialises every MMA in the kernel if it cannot prove that. `pin` helps it to.
#pragma once

#include "cuda/kernels/ptx/math.cuh"

namespace rapt::cuda::ptx {

inline constexpr int kWarpgroupThreads = 128;

RAPT_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
RAPT_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `kPending` of the committed groups, the latest, are unfinished.
template <int kPending>
RAPT_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Lowers or raises the register count of each thread. A whole warpgroup calls it.
template <int kRegisters>
RAPT_INLINE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
RAPT_INLINE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// d = A B, or d += A B. B is a shared-memory descriptor; A is one too, or four registers.
/// A "transposed" operand is MN-major, and any other K-major. fp8 operands must be K-major.
template <int kN>
struct Wgmma;

// An asm statement has to spell out its operands. RAPT_ACC_N applies F to the numbers of the N / 2
// accumulators, and each row of the second table gives the numbers of the operands after them.
#define RAPT_ACC_8(F) F##_FIRST
#define RAPT_ACC_16(F) RAPT_ACC_8(F) F(4, 5, 6, 7)
#define RAPT_ACC_24(F) RAPT_ACC_16(F) F(8, 9, 10, 11)
#define RAPT_ACC_32(F) RAPT_ACC_24(F) F(12, 13, 14, 15)
#define RAPT_ACC_40(F) RAPT_ACC_32(F) F(16, 17, 18, 19)
#define RAPT_ACC_48(F) RAPT_ACC_40(F) F(20, 21, 22, 23)
#define RAPT_ACC_56(F) RAPT_ACC_48(F) F(24, 25, 26, 27)
#define RAPT_ACC_64(F) RAPT_ACC_56(F) F(28, 29, 30, 31)
#define RAPT_ACC_72(F) RAPT_ACC_64(F) F(32, 33, 34, 35)
#define RAPT_ACC_80(F) RAPT_ACC_72(F) F(36, 37, 38, 39)
#define RAPT_ACC_88(F) RAPT_ACC_80(F) F(40, 41, 42, 43)
#define RAPT_ACC_96(F) RAPT_ACC_88(F) F(44, 45, 46, 47)
#define RAPT_ACC_104(F) RAPT_ACC_96(F) F(48, 49, 50, 51)
#define RAPT_ACC_112(F) RAPT_ACC_104(F) F(52, 53, 54, 55)
#define RAPT_ACC_120(F) RAPT_ACC_112(F) F(56, 57, 58, 59)
#define RAPT_ACC_128(F) RAPT_ACC_120(F) F(60, 61, 62, 63)
#define RAPT_ACC_136(F) RAPT_ACC_128(F) F(64, 65, 66, 67)
#define RAPT_ACC_144(F) RAPT_ACC_136(F) F(68, 69, 70, 71)
#define RAPT_ACC_152(F) RAPT_ACC_144(F) F(72, 73, 74, 75)
#define RAPT_ACC_160(F) RAPT_ACC_152(F) F(76, 77, 78, 79)
#define RAPT_ACC_168(F) RAPT_ACC_160(F) F(80, 81, 82, 83)
#define RAPT_ACC_176(F) RAPT_ACC_168(F) F(84, 85, 86, 87)
#define RAPT_ACC_184(F) RAPT_ACC_176(F) F(88, 89, 90, 91)
#define RAPT_ACC_192(F) RAPT_ACC_184(F) F(92, 93, 94, 95)
#define RAPT_ACC_200(F) RAPT_ACC_192(F) F(96, 97, 98, 99)
#define RAPT_ACC_208(F) RAPT_ACC_200(F) F(100, 101, 102, 103)
#define RAPT_ACC_216(F) RAPT_ACC_208(F) F(104, 105, 106, 107)
#define RAPT_ACC_224(F) RAPT_ACC_216(F) F(108, 109, 110, 111)
#define RAPT_ACC_232(F) RAPT_ACC_224(F) F(112, 113, 114, 115)
#define RAPT_ACC_240(F) RAPT_ACC_232(F) F(116, 117, 118, 119)
#define RAPT_ACC_248(F) RAPT_ACC_240(F) F(120, 121, 122, 123)
#define RAPT_ACC_256(F) RAPT_ACC_248(F) F(124, 125, 126, 127)

// clang-format off
#define RAPT_NAMES_FIRST "%0, %1, %2, %3"
#define RAPT_NAMES(i, j, k, l) ", %" #i ", %" #j ", %" #k ", %" #l
#define RAPT_BIND_FIRST "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define RAPT_BIND(i, j, k, l) , "+f"(d[i]), "+f"(d[j]), "+f"(d[k]), "+f"(d[l])

#define RAPT_ASM(N, K_AND_TYPES, ADD, OPERANDS, ...)                                               \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #ADD ", 0;\n"                                \
               "wgmma.mma_async.sync.aligned.m64n" #N K_AND_TYPES                                  \
               " {" RAPT_ACC_##N(RAPT_NAMES) "}, " OPERANDS "; }"                                  \
               : RAPT_ACC_##N(RAPT_BIND)                                                           \
               : "r"(static_cast<int>(add)), __VA_ARGS__)

#define RAPT_TYPED_ASM(N, ADD, OPERANDS, TRANSPOSES, ...)                                          \
  if constexpr (kType == Scalar::bfloat16) {                                                       \
    RAPT_ASM(N, "k16.f32.bf16.bf16", ADD, OPERANDS TRANSPOSES, __VA_ARGS__);                       \
  } else if constexpr (kType == Scalar::float16) {                                                 \
    RAPT_ASM(N, "k16.f32.f16.f16", ADD, OPERANDS TRANSPOSES, __VA_ARGS__);                         \
  } else {                                                                                         \
    RAPT_ASM(N, "k32.f32.e4m3.e4m3", ADD, OPERANDS, __VA_ARGS__);                                  \
  }

#define RAPT_WGMMA(N, ADD, B, TB, A0, A1, A2, A3)                                                  \
  template <>                                                                                      \
  struct Wgmma<N> {                                                                                \
    template <Scalar kType, bool kTransposedA, bool kTransposedB>                                  \
    static RAPT_INLINE void run(float (&d)[(N) / 2], u64 a, u64 b, bool add) {                     \
      RAPT_TYPED_ASM(N, ADD, "%" #A0 ", %" #B ", add, 1, 1", ", %" #A1 ", %" #TB,                  \
                     "l"(b), "n"(int{kTransposedB}), "l"(a), "n"(int{kTransposedA}))               \
    }                                                                                              \
    template <Scalar kType, bool kTransposedB>                                                     \
    static RAPT_INLINE void run(float (&d)[(N) / 2], const u32* a, u64 b, bool add) {              \
      RAPT_TYPED_ASM(N, ADD,                                                                       \
                     "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", add, 1, 1", ", %" #TB,    \
                     "l"(b), "n"(int{kTransposedB}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))   \
    }                                                                                              \
  };

RAPT_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
RAPT_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
RAPT_WGMMA(24, 12, 13, 14, 15, 16, 17, 18)
RAPT_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
RAPT_WGMMA(40, 20, 21, 22, 23, 24, 25, 26)
RAPT_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
RAPT_WGMMA(56, 28, 29, 30, 31, 32, 33, 34)
RAPT_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
RAPT_WGMMA(72, 36, 37, 38, 39, 40, 41, 42)
RAPT_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
RAPT_WGMMA(88, 44, 45, 46, 47, 48, 49, 50)
RAPT_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
RAPT_WGMMA(104, 52, 53, 54, 55, 56, 57, 58)
RAPT_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
RAPT_WGMMA(120, 60, 61, 62, 63, 64, 65, 66)
RAPT_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
RAPT_WGMMA(136, 68, 69, 70, 71, 72, 73, 74)
RAPT_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
RAPT_WGMMA(152, 76, 77, 78, 79, 80, 81, 82)
RAPT_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
RAPT_WGMMA(168, 84, 85, 86, 87, 88, 89, 90)
RAPT_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
RAPT_WGMMA(184, 92, 93, 94, 95, 96, 97, 98)
RAPT_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
RAPT_WGMMA(200, 100, 101, 102, 103, 104, 105, 106)
RAPT_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
RAPT_WGMMA(216, 108, 109, 110, 111, 112, 113, 114)
RAPT_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
RAPT_WGMMA(232, 116, 117, 118, 119, 120, 121, 122)
RAPT_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
RAPT_WGMMA(248, 124, 125, 126, 127, 128, 129, 130)
RAPT_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace rapt::cuda::ptx
