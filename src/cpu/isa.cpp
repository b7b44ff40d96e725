#include "cpu/isa.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/check.hpp"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace rapt::cpu {
namespace {

constexpr std::array<std::string_view, 5> kNames{"generic", "avx2", "avx512", "avx512_bf16", "amx"};

/// Whether the processor has AMX for bfloat16, and Linux lets this process use it.
[[maybe_unused]] bool enable_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr unsigned kTileAndBfloat16 = 1U << 24 | 1U << 22;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  std::array<unsigned, 4> words{};
  return __get_cpuid_count(7, 0, &words[0], &words[1], &words[2], &words[3]) != 0 &&
         (words[3] & kTileAndBfloat16) == kTileAndBfloat16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

Isa widest_supported([[maybe_unused]] Isa allowed) {
#ifdef __x86_64__
  // Every processor with these two has F16C as well.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::generic;
#ifdef RAPT_EMULATE_AVX512
  return Isa::amx;
#endif
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return Isa::avx2;
  }
  if (!__builtin_cpu_supports("avx512bf16")) return Isa::avx512;
  if (allowed < Isa::amx) return Isa::avx512_bf16;
  if (enable_amx()) return Isa::amx;
  // Intel's dot product of pairs takes twice as long as the two multiply-adds that it replaces.
  return __builtin_cpu_is("intel") ? Isa::avx512 : Isa::avx512_bf16;
#else
  return Isa::generic;
#endif
}

Isa widest_allowed() {
  const char* cap = std::getenv("RAPT_CPU_ISA");
  if (cap == nullptr || *cap == '\0') return Isa::amx;
  const auto* found = std::ranges::find(kNames, cap);
  if (found == kNames.end()) {
    bad_value("RAPT_CPU_ISA is \"", cap,
              "\", but must be generic, avx2, avx512, avx512_bf16 or amx");
  }
  return static_cast<Isa>(found - kNames.begin());
}

}  // namespace

Isa active_isa() {
  static const Isa allowed = widest_allowed();
  static const Isa isa = std::min(widest_supported(allowed), allowed);
  return isa;
}

std::string_view name_of(Isa isa) { return kNames.at(static_cast<std::size_t>(isa)); }

}  // namespace rapt::cpu
