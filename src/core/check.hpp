// Checks that every entry point shares. A passing check builds no string.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <ostream>
#include <sstream>
#include <string_view>

#include <rapt/tensor.hpp>

#include "rules/strided.hpp"

namespace rapt {

std::ostream& operator<<(std::ostream& stream, const Extents& extents);
std::ostream& operator<<(std::ostream& stream, DType dtype);

/// Throws an `Error` whose message is `parts`, printed one after another.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Error::Kind kind, Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(kind, message.str());
}

template <class... Parts>
[[noreturn]] void bad_value(const Parts&... parts) {
  fail(Error::Kind::value, parts...);
}

template <class... Parts>
[[noreturn]] void bad_type(const Parts&... parts) {
  fail(Error::Kind::type, parts...);
}

constexpr Scalar scalar_of(DType dtype) { return static_cast<Scalar>(dtype); }
constexpr DType dtype_of(Scalar type) { return static_cast<DType>(type); }
static_assert(scalar_of(DType::float8_e4m3) == Scalar::float8_e4m3, "Both list the same types");

/// A set of element types.
struct Types {
  template <class... More>
  constexpr Types(DType dtype, More... more) : bits((bit_of(dtype) | ... | bit_of(more))) {}
  static constexpr unsigned bit_of(DType dtype) { return 1U << static_cast<unsigned>(dtype); }

  unsigned bits;
};

std::ostream& operator<<(std::ostream& stream, Types types);

inline constexpr Types kIntegers{DType::int32, DType::int64};
inline constexpr Types kFloats{DType::float16, DType::bfloat16, DType::float32};
inline constexpr Types kFloatsOrFp8{DType::float16, DType::bfloat16, DType::float32,
                                    DType::float8_e4m3};

/// Whether `shape`, padded on the left with 1s, has on each axis 1 or the size of `full`.
bool broadcasts(const Extents& shape, const Extents& full);

/// No axis is negative, and counts of elements and bytes cannot overflow.
void check_extents(std::string_view name, const Extents& shape);
void check_type(std::string_view name, const View& view, Types types);
inline void check_float(std::string_view name, const View& view) {
  check_type(name, view, kFloats);
}
void check_same_type(std::string_view name, const View& view, std::string_view like_name,
                     const View& like);
void check_shape(std::string_view name, const Extents& shape, const Extents& wanted);
void check_like(std::string_view name, const View& view, const Extents& shape, DType dtype);
void check_buffer(std::string_view name, const Buffer& buffer, std::size_t bytes);
void check_context(const Context& context);

/// An optional argument must be given exactly if the plan was made with it.
inline void check_presence(std::string_view name, bool given, bool planned) {
  if (given != planned) {
    bad_value(name, given ? " is given, but the plan was made without it"
                          : " is missing, but the plan was made with it");
  }
}

inline void check_training(bool training) {
  if (!training) bad_value("training is false, but backward needs a plan made with it");
}

enum class Access : u8 { read, write };

/// Checks the data pointer and the strides of a view, and returns the strides, with 0 for each
/// axis of size 1.
Extents checked_strides(std::string_view name, const View& view, Access access);

/// The last axes of a tensor, by the canonical stride that each one sets.
using Axes = std::initializer_list<i64 Strided::*>;

/// The canonical form of a view. The axes before `last_axes`, two at most, are batch axes.
Strided strided_of(std::string_view name, const View& view, Axes last_axes, Access access);

}  // namespace rapt
