// What NVRTC knows without being told, declared so that clang-tidy can parse device code.
// A kernel that uses another intrinsic needs it added here.
#pragma once
#pragma clang system_header

#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __forceinline__ inline
#define __noinline__

using size_t = decltype(sizeof(0));

// clang-format off
struct uint2 { unsigned x, y; };
struct uint3 { unsigned x, y, z; };
struct uint4 { unsigned x, y, z, w; };
struct int2 { int x, y; };
struct int4 { int x, y, z, w; };
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };

extern const uint3 threadIdx, blockIdx, blockDim, gridDim;

uint2 make_uint2(unsigned, unsigned);
uint4 make_uint4(unsigned, unsigned, unsigned, unsigned);
float2 make_float2(float, float);
float4 make_float4(float, float, float, float);

void __syncthreads(), __syncwarp(unsigned = ~0U), __threadfence(), __nanosleep(unsigned);
int __any_sync(unsigned, int), __all_sync(unsigned, int), __syncthreads_or(int);
int __syncthreads_count(int);
unsigned __ballot_sync(unsigned, int);
template <class T> T __shfl_sync(unsigned, T, int, int = 32);
template <class T> T __shfl_up_sync(unsigned, T, unsigned, int = 32);
template <class T> T __shfl_down_sync(unsigned, T, unsigned, int = 32);
template <class T> T __shfl_xor_sync(unsigned, T, int, int = 32);
template <class T> T __reduce_add_sync(unsigned, T);
template <class T> T __reduce_min_sync(unsigned, T);
template <class T> T __reduce_max_sync(unsigned, T);
template <class T> T __reduce_and_sync(unsigned, T);
template <class T> T __reduce_or_sync(unsigned, T);

template <class T> T __ldcg(const T*);
template <class T> T __ldcs(const T*);
template <class T, class U = T> void __stcg(T*, U);
template <class T, class U> T atomicAdd(T*, U);
template <class T, class U> T atomicInc(T*, U);
template <class T, class U> T atomicMin(T*, U);
template <class T, class U> T atomicMax(T*, U);
template <class T, class U> T atomicOr(T*, U);
template <class T, class U> T atomicExch(T*, U);
size_t __cvta_generic_to_shared(const void*);
void* __cvta_shared_to_generic(size_t);
[[gnu::const]] bool __isGlobal(const void*);

int __float2int_rn(float);
long long __double2ll_rn(double);
int abs(int), __ffs(unsigned), __clz(unsigned), __popc(unsigned), __float_as_int(float);
unsigned __umulhi(unsigned, unsigned), __brev(unsigned), __float_as_uint(float);
unsigned __vsetne4(unsigned, unsigned);
unsigned __funnelshift_l(unsigned, unsigned, unsigned);
unsigned __funnelshift_lc(unsigned, unsigned, unsigned);
unsigned __funnelshift_r(unsigned, unsigned, unsigned);
unsigned __funnelshift_rc(unsigned, unsigned, unsigned);
float __uint_as_float(unsigned), __int_as_float(int), __expf(float), __logf(float);
float __fmul_rn(float, float), __fadd_rn(float, float), __fdividef(float, float);
float __fsqrt_rn(float);
float __fmaf_ru(float, float, float);
float fabsf(float), expf(float), exp2f(float), logf(float), log2f(float), tanhf(float);
float sqrtf(float), rsqrtf(float), copysignf(float, float);
float floorf(float), rintf(float), expm1f(float), log1pf(float), erff(float);
float sinf(float), cosf(float), atanf(float), fmodf(float, float), powf(float, float);
float fmaxf(float, float), fminf(float, float), fmaf(float, float, float);
// clang-format on
