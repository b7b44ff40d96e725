// The choice of instruction set, made at run time.
//
// A kernel is declared as `template <Isa> void kernel(...)`. A source file under kernels/, which is
// compiled once for each set, defines `template <> void kernel<RAPT_ISA::kIsa>(...)`. Callers write
// `dispatch([&]<Isa isa> { kernel<isa>(...); })`.
#pragma once

#include <cstdint>
#include <string_view>

namespace rapt::cpu {

/// Each set includes those before it. AMX changes only the GEMMs, so it has no kernels of its own:
/// those of `avx512_bf16` use it when `Call::gemm_kind` says so.
enum class Isa : std::uint8_t { generic, avx2, avx512, avx512_bf16, amx };

/// Floats in the widest vector, and in a cache line.
inline constexpr int kLine = 16;

/// The widest set that this processor runs and that `RAPT_CPU_ISA` allows.
Isa active_isa();

std::string_view name_of(Isa isa);

template <class Function>
auto dispatch(Function function) {
  switch (active_isa()) {
#ifdef __x86_64__
    case Isa::amx:
    case Isa::avx512_bf16:
      return function.template operator()<Isa::avx512_bf16>();
    case Isa::avx512:
      return function.template operator()<Isa::avx512>();
    case Isa::avx2:
      return function.template operator()<Isa::avx2>();
#endif
    default:
      return function.template operator()<Isa::generic>();
  }
}

}  // namespace rapt::cpu
