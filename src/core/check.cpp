#include "core/check.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

namespace rapt {
namespace {

constexpr std::int64_t kMaxElements = std::int64_t{1} << 56;
constexpr std::size_t kBufferAlignment = 16;

bool is_aligned(const void* pointer, std::size_t power_of_two) {
  return (reinterpret_cast<std::uintptr_t>(pointer) & (power_of_two - 1)) == 0;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Extents& extents) {
  stream << '(';
  for (int axis = 0; axis < extents.rank(); ++axis)
    stream << (axis > 0 ? ", " : "") << extents[axis];
  return stream << (extents.rank() == 1 ? ",)" : ")");
}

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  constexpr std::array kNames{"bool",     "int32",   "int64",      "float16",
                              "bfloat16", "float32", "float8_e4m3"};
  return stream << kNames.at(static_cast<std::size_t>(dtype));
}

std::ostream& operator<<(std::ostream& stream, Types types) {
  for (unsigned rest = types.bits; rest != 0; rest &= rest - 1) {
    if (rest != types.bits) stream << (std::has_single_bit(rest) ? " or " : ", ");
    stream << static_cast<DType>(std::countr_zero(rest));
  }
  return stream;
}

bool broadcasts(const Extents& shape, const Extents& full) {
  const auto fits = [](i64 size, i64 full_size) { return size == 1 || size == full_size; };
  return shape.rank() <= full.rank() &&
         std::equal(shape.begin(), shape.end(), full.end() - shape.rank(), fits);
}

void check_extents(std::string_view name, const Extents& shape) {
  std::int64_t elements = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 0) bad_value(name, " has shape ", shape, ", but no axis may be negative");
    if (__builtin_mul_overflow(elements, std::max<std::int64_t>(extent, 1), &elements) ||
        elements > kMaxElements) {
      bad_value(name, " has shape ", shape, ", but may have at most 2^56 elements");
    }
  }
}

void check_buffer(std::string_view name, const Buffer& buffer, std::size_t bytes) {
  if (bytes == 0) return;
  if (buffer.data == nullptr) bad_value(name, " is null, but must hold ", bytes, " bytes");
  if (buffer.bytes < bytes) bad_value(name, " holds ", buffer.bytes, " bytes, but needs ", bytes);
  if (!is_aligned(buffer.data, kBufferAlignment)) {
    bad_value(name, " is at address ", buffer.data, ", but must be aligned to 16 bytes");
  }
}

void check_context(const Context& context, std::size_t workspace_bytes) {
  if (context.threads < 0) {
    bad_value("threads is ", context.threads, ", but must be positive, or 0 for the default");
  }
  check_buffer("workspace", context.workspace, workspace_bytes);
}

Extents checked_strides(std::string_view name, const View& view, Access access) {
  const bool contiguous = view.strides.rank() == 0;
  if (!contiguous && view.strides.rank() != view.shape.rank()) {
    bad_value(name, " has strides ", view.strides, ", but needs one for each axis of its shape ",
              view.shape, ", or none if it is contiguous");
  }
  Extents strides = view.shape;
  std::int64_t elements = 1;
  bool overlaps = false;
  for (int axis = view.shape.rank() - 1; axis >= 0; --axis) {
    const std::int64_t stride = contiguous ? elements : view.strides[axis];
    strides[axis] = view.shape[axis] == 1 ? 0 : stride;
    overlaps |= view.shape[axis] > 1 && stride == 0;
    elements *= view.shape[axis];
  }
  if (elements == 0) return strides;
  if (view.data == nullptr) bad_value(name, " has shape ", view.shape, ", but its data is null");
  if (!is_aligned(view.data, size_of(view.dtype))) {
    bad_value(name, " is at address ", view.data, ", but ", view.dtype, " must be aligned to ",
              size_of(view.dtype), " bytes");
  }
  if (overlaps && access == Access::write) {
    bad_value(name, " has shape ", view.shape, " and strides ", view.strides,
              ", but an output needs memory of its own for each element: no stride may be 0");
  }
  return strides;
}

Strided strided_of(std::string_view name, const View& view, LastAxes last_axes, Access access) {
  const Extents strides = checked_strides(name, view, access);
  Strided strided{.data = view.data, .type = scalar_of(view.dtype), .present = true};
  int axis = strides.rank() - static_cast<int>(last_axes.size());
  if (axis > 0) strided.inner = strides[axis - 1];
  if (axis > 1) strided.outer = strides[axis - 2];
  for (const auto member : last_axes) strided.*member = strides[axis++];
  return strided;
}

}  // namespace rapt
