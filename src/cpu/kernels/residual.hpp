// Writing and reading the residuals of a vector of outputs: see rules/residual.hpp.
#pragma once

#include <type_traits>

#include "cpu/kernels/elements.hpp"
#include "rules/residual.hpp"

namespace rapt::cpu::RAPT_ISA {

template <class T>
inline constexpr Scalar kScalarOf = std::is_same_v<T, BFloat> ? Scalar::bfloat16 : Scalar::float16;

template <class T>
Floats rounded_to(Floats exact) {
  if constexpr (std::is_same_v<T, BFloat>) return floats_of(bfloat_bits(exact) << 16);
  T elements[kLanes];
  store(elements, exact);
  return load(elements);
}

template <class T>
void store_residual(u8* to, int count, Floats exact) {
  const Words words = residual_in_third_byte<kScalarOf<T>>(bits_of(exact));
  const Bytes bytes = narrow(std::bit_cast<Ints>(words << 8) >> 24);
  std::memcpy(to, &bytes, min(count, kLanes));
}

/// What restores one row of the output.
struct RowResidual {
  const u8* bytes;   ///< Null if the call keeps none.
  float keep_scale;  ///< Dropout's, if the row attends to one key, and else 1.

  /// The outputs from `column` on, as they were before rounding.
  template <class T>
  [[nodiscard]] Floats restore(Floats rounded, int column, int count) const {
    Bytes own{};
    std::memcpy(&own, bytes + column, min(count, kLanes));
    const Floats restored =
        with_residual<kScalarOf<T>, Ints>(rounded, std::bit_cast<Words>(widen(own)));
    if (keep_scale <= 1) return restored;
    return snapped_to_kept_value<kScalarOf<T>, Words>(rounded, restored, keep_scale, 1 / keep_scale,
                                                      [](Floats x) { return rounded_to<T>(x); });
  }
};

}  // namespace rapt::cpu::RAPT_ISA
