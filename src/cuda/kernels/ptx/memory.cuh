// Shared and global memory access.
//
// Shared memory is addressed by 32-bit integers throughout: NVRTC 13.0 keeps pointers to it in 64
// bits, which costs an add with carry for every offset.
#pragma once

#include "cuda/kernels/ptx/math.cuh"

namespace rapt::cuda::ptx {

/// Sixteen bytes, the widest access.
struct alignas(16) Words {
  u32 word[4];
};

RAPT_INLINE Words words_from(const float* four) {
  return {{__float_as_uint(four[0]), __float_as_uint(four[1]), __float_as_uint(four[2]),
           __float_as_uint(four[3])}};
}

RAPT_INLINE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

/// The start of the CTA's dynamic shared memory. It is aligned to 1024 bytes in a kernel that
/// has no static shared memory.
RAPT_INLINE u32 dynamic_shared() {
  extern __shared__ __align__(1024) u8 memory[];
  return shared_address(memory);
}

/// An object in shared memory. Kernels keep rarely used state there, out of the registers.
template <class T>
RAPT_INLINE T& shared_object(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

RAPT_INLINE u32 ld_shared(u32 address) {
  u32 value;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

RAPT_INLINE void ld_shared_v2(u32 address, float& first, float& second) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(first), "=f"(second)
               : "r"(address)
               : "memory");
}

RAPT_INLINE Words ld_shared_v4(u32 address) {
  Words w;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.word[0]), "=r"(w.word[1]), "=r"(w.word[2]), "=r"(w.word[3])
               : "r"(address)
               : "memory");
  return w;
}

RAPT_INLINE void st_shared(u32 address, u32 value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

RAPT_INLINE void red_shared_add(u32 address, int value) {
  asm volatile("red.shared.add.s32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

/// Returns the old value. It both acquires and releases, within the CTA.
RAPT_INLINE u32 atom_shared_add_ordered(u32 address, u32 value) {
  u32 old;
  asm volatile("atom.acq_rel.cta.shared.add.u32 %0, [%1], %2;"
               : "=r"(old)
               : "r"(address), "r"(value)
               : "memory");
  return old;
}

RAPT_INLINE void red_shared_max(u32 address, u32 value) {
  asm volatile("red.shared.max.u32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

RAPT_INLINE void st_shared_v4(u32 address, const Words& w) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(w.word[0]),
               "r"(w.word[1]), "r"(w.word[2]), "r"(w.word[3])
               : "memory");
}

/// Loads four 8 x 8 matrices of 16-bit values. Lanes 8m to 8m + 7 give the rows of matrix m.
template <bool kTranspose = false>
RAPT_INLINE Words ldmatrix(u32 row_address) {
  Words w;
#define RAPT_LDMATRIX(TRANS)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(w.word[0]), "=r"(w.word[1]), "=r"(w.word[2]), "=r"(w.word[3])        \
               : "r"(row_address)                                                          \
               : "memory")
  if constexpr (kTranspose) RAPT_LDMATRIX(".trans");
  if constexpr (!kTranspose) RAPT_LDMATRIX("");
#undef RAPT_LDMATRIX
  return w;
}

/// The reverse of `ldmatrix`. Needs compute capability 9.0.
RAPT_INLINE void stmatrix(u32 row_address, const Words& w) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(w.word[0]), "r"(w.word[1]), "r"(w.word[2]), "r"(w.word[3])
      : "memory");
}

/// Like `stmatrix`, but a lane's address is where a column of its matrix goes.
RAPT_INLINE void stmatrix_trans(u32 address, const Words& w) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(w.word[0]), "r"(w.word[1]), "r"(w.word[2]), "r"(w.word[3])
      : "memory");
}

/// Two matrices, at the addresses of the first 16 lanes.
RAPT_INLINE void stmatrix_trans(u32 address, u32 first, u32 second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address),
               "r"(first), "r"(second)
               : "memory");
}

/// Loads up to 32 bits, unordered with other accesses but after any earlier `griddepcontrol.wait`.
/// It replaces `__ldg`, whose data must not change while the kernel runs: under programmatic
/// dependent launch a kernel already runs while its inputs are being written.
template <class T>
RAPT_INLINE u32 ld_global(const T* pointer) {
  static_assert(sizeof(T) <= 4);
  u32 bits;
  asm volatile("ld.global.u%2 %0, [%1];" : "=r"(bits) : "l"(pointer), "n"(8 * sizeof(T)));
  return bits;
}

RAPT_INLINE Words ld_global_v4(const void* pointer) {
  Words w;
  asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.word[0]), "=r"(w.word[1]), "=r"(w.word[2]), "=r"(w.word[3])
               : "l"(pointer));
  return w;
}

// Predicated loads. Written with an `if`, each would wait in a branch of its own.

RAPT_INLINE Words ld_global_v4_or_zeros(u64 address, bool exists) {
  Words w{};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(w.word[0]), "+r"(w.word[1]), "+r"(w.word[2]), "+r"(w.word[3])
               : "l"(address), "r"(static_cast<int>(exists)));
  return w;
}

RAPT_INLINE uint2 ld_global_v2_or_zeros(u64 address, bool exists) {
  uint2 w{};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.b32 {%0, %1}, [%2]; }"
               : "+r"(w.x), "+r"(w.y)
               : "l"(address), "r"(static_cast<int>(exists)));
  return w;
}

RAPT_INLINE void st_global_v4(void* pointer, const Words& w) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(pointer), "r"(w.word[0]),
               "r"(w.word[1]), "r"(w.word[2]), "r"(w.word[3]));
}

/// A predicated store. Written as an `if`, it becomes a branch with the address computed inside.
RAPT_INLINE void st_global_v4_if(bool condition, void* pointer, const Words& w) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(
          pointer),
      "r"(w.word[0]), "r"(w.word[1]), "r"(w.word[2]), "r"(w.word[3]),
      "r"(static_cast<int>(condition)));
}

RAPT_INLINE void st_global_v2_if(bool condition, void* pointer, float first, float second) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.f32 [%0], {%1, %2}; }" ::"l"(pointer),
      "f"(first), "f"(second), "r"(static_cast<int>(condition)));
}

RAPT_INLINE void st_global_if(bool condition, float* pointer, float value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.f32 [%0], %1; }" ::"l"(pointer),
               "f"(value), "r"(static_cast<int>(condition)));
}

/// An atomic maximum of floats, in which a positive NaN wins. Floats without a sign are ordered as
/// signed integers are, and those with one in the reverse order of unsigned integers.
RAPT_INLINE void red_max_if(bool condition, float* pointer, float value) {
  const int bits = __float_as_int(value);
  asm volatile(
      "{ .reg .pred p, q; setp.ne.b32 p, %2, 0; setp.ne.b32 q, %3, 0;\n"
      "@p red.global.max.s32 [%0], %1; @q red.global.min.u32 [%0], %1; }" ::"l"(pointer),
      "r"(bits), "r"(static_cast<int>(condition && bits >= 0)),
      "r"(static_cast<int>(condition && bits < 0)));
}

// Accesses of one float or four that bypass L1, for sums that several CTAs share.

#if __CUDA_ARCH__ >= 900
inline constexpr int kWidestRed = 4;
#else
inline constexpr int kWidestRed = 1;
#endif

template <int kWidth>
RAPT_INLINE void ld_global_cg(float* values, const float* pointer) {
  if constexpr (kWidth == 1) {
    values[0] = __ldcg(pointer);
  } else {
    const float4 four = __ldcg(reinterpret_cast<const float4*>(pointer));
    values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
  }
}

template <int kWidth>
RAPT_INLINE void st_global_cg(float* pointer, const float* values) {
  if constexpr (kWidth == 1) {
    __stcg(pointer, values[0]);
  } else {
    __stcg(reinterpret_cast<float4*>(pointer), {values[0], values[1], values[2], values[3]});
  }
}

template <int kWidth>
RAPT_INLINE void red_add(float* pointer, const float* values) {
  if constexpr (kWidth == 1) {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(pointer), "f"(values[0]) : "memory");
  } else {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(pointer), "f"(values[0]),
                 "f"(values[1]), "f"(values[2]), "f"(values[3])
                 : "memory");
  }
}

// These two are unordered with other accesses, for sums that only a later kernel reads.
RAPT_INLINE void red_add(double* pointer, double value) {
  asm volatile("red.global.add.f64 [%0], %1;" ::"l"(pointer), "d"(value));
}

RAPT_INLINE void red_add(u64* pointer, u64 value) {
  asm volatile("red.global.add.u64 [%0], %1;" ::"l"(pointer), "l"(value));
}

/// Returns the bits that it found, or without the `condition`, those `expected`.
RAPT_INLINE u32 atom_cas_if(bool condition, float* pointer, u32 expected, u32 desired) {
  u32 found = expected;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p atom.global.cas.b32 %0, [%1], %2, %3; }"
               : "+r"(found)
               : "l"(pointer), "r"(expected), "r"(desired), "r"(static_cast<int>(condition))
               : "memory");
  return found;
}

RAPT_INLINE int ld_acquire(const int* pointer) {
  int value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(pointer) : "memory");
  return value;
}

RAPT_INLINE void red_release_add(int* pointer, int value, bool condition = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p red.release.gpu.global.add.s32 [%0], %1; }" ::"l"(
          pointer),
      "r"(value), "r"(static_cast<int>(condition))
      : "memory");
}

inline constexpr int kLineBytes = 128;

/// Lets L2 drop an aligned line without writing it back. What the line then holds is undefined.
RAPT_INLINE void discard(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

}  // namespace rapt::cuda::ptx
