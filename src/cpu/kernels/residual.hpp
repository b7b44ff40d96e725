// What rounding to 16 bits took from an output, in a byte. Backward needs dout . out, and with a
// rounded output that sum is wrong by far more than the gradients it is subtracted from.
#pragma once

#include <type_traits>

#include "cpu/kernels/elements.hpp"

namespace rapt::cpu::RAPT_ISA {

using Bytes = signed char __attribute__((vector_size(kLanes)));

/// A residual counts steps of 2^shift in the bit pattern of a float: 1/128 of T's last place,
/// so that a tie in either direction is exact.
template <class T>
inline constexpr int kResidualShift = std::is_same_v<T, BFloat> ? 9 : 6;

template <class T>
void store_residual(u8* to, int count, Floats exact, Floats rounded) {
  constexpr int kShift = kResidualShift<T>;
  Ints steps =
      std::bit_cast<Ints>(bits_of(exact) - bits_of(rounded) + (1U << (kShift - 1))) >> kShift;
  // Only a subnormal float16 can be further off, and then by too little to matter.
  steps = steps > 127 ? 127 : steps;
  steps = steps < -128 ? -128 : steps;
  const Bytes bytes = __builtin_convertvector(steps, Bytes);
  if (count >= kLanes) {
    write(to, bytes);
  } else {
    std::memcpy(to, &bytes, count);
  }
}

template <class T>
Floats with_residual(Floats rounded, const u8* from, int count) {
  Bytes bytes{};
  if (count >= kLanes) {
    bytes = read<Bytes>(from);
  } else {
    std::memcpy(&bytes, from, count);
  }
  const auto steps = std::bit_cast<Words>(__builtin_convertvector(bytes, Ints));
  return floats_of(bits_of(rounded) + (steps << kResidualShift<T>));
}

}  // namespace rapt::cpu::RAPT_ISA
