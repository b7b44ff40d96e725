#include "cpu/isa.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/check.hpp"

namespace rapt::cpu {
namespace {

constexpr std::array<std::string_view, 4> kNames{"generic", "avx2", "avx512", "avx512_bf16"};

Isa widest_supported() {
#ifdef __x86_64__
  // Every processor with these two has F16C as well.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::generic;
#ifdef RAPT_EMULATE_AVX512
  return Isa::avx512_bf16;
#endif
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return Isa::avx2;
  }
  return __builtin_cpu_supports("avx512bf16") ? Isa::avx512_bf16 : Isa::avx512;
#else
  return Isa::generic;
#endif
}

Isa widest_allowed() {
  const char* cap = std::getenv("RAPT_CPU_ISA");
  if (cap == nullptr || *cap == '\0') return Isa::avx512_bf16;
  const auto* found = std::ranges::find(kNames, cap);
  if (found == kNames.end()) {
    bad_value("RAPT_CPU_ISA is \"", cap, "\", but must be generic, avx2, avx512 or avx512_bf16");
  }
  return static_cast<Isa>(found - kNames.begin());
}

}  // namespace

Isa active_isa() {
  static const Isa isa = std::min(widest_supported(), widest_allowed());
  return isa;
}

std::string_view name_of(Isa isa) { return kNames.at(static_cast<std::size_t>(isa)); }

}  // namespace rapt::cpu
