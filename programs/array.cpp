#include "array.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <limits>
#include <new>
#include <numeric>

namespace {

using rapt::DType;

/// Inputs are random, so bfloat16 may simply drop the low bits.
std::uint16_t narrowed(DType dtype, float value) {
  return dtype == DType::float16 ? std::bit_cast<std::uint16_t>(static_cast<_Float16>(value))
                                 : std::bit_cast<std::uint32_t>(value) >> 16;
}

float widened(DType dtype, std::uint16_t bits) {
  return dtype == DType::float16 ? static_cast<float>(std::bit_cast<_Float16>(bits))
                                 : std::bit_cast<float>(std::uint32_t{bits} << 16);
}

std::size_t elements_in(const rapt::Extents& shape) {
  const double count = std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies{});
  if (count > 0x1p48) throw std::bad_alloc();
  return static_cast<std::size_t>(count);
}

}  // namespace

Array::Array(rapt::Device device, DType dtype, const rapt::Extents& shape)
    : dtype_(dtype),
      shape_(shape),
      size_(elements_in(shape)),
      memory_(device, size_ * rapt::size_of(dtype)) {
  assign(std::vector(size_, std::numeric_limits<float>::quiet_NaN()));
}

void Array::fill_normal(std::mt19937& random) {
  std::normal_distribution<float> normal;
  std::vector<float> values(size_);
  std::ranges::generate(values, [&] { return normal(random); });
  assign(values);
}

void Array::assign(std::span<const float> values) {
  if (dtype_ == DType::float32) {
    memory_.upload(values.data());
    return;
  }
  std::vector<std::uint16_t> bits(size_);
  std::ranges::transform(values, bits.begin(), std::bind_front(narrowed, dtype_));
  memory_.upload(bits.data());
}

std::vector<float> Array::values() const {
  std::vector<float> values(size_);
  if (dtype_ == DType::float32) {
    memory_.download(values.data());
    return values;
  }
  std::vector<std::uint16_t> bits(size_);
  memory_.download(bits.data());
  std::ranges::transform(bits, values.begin(), std::bind_front(widened, dtype_));
  return values;
}
