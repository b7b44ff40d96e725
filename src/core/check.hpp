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
// NOLINTNEXTLINE(performance-unnecessary-value-param): literals of all lengths decay to one type.
[[noreturn, gnu::cold, gnu::noinline]] void fail(Error::Kind kind, auto... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(kind, message.str());
}

[[noreturn]] void bad_value(const auto&... parts) { fail(Error::Kind::value, parts...); }

[[noreturn]] void bad_type(const auto&... parts) { fail(Error::Kind::type, parts...); }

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
void check_buffer(std::string_view name, const Buffer& buffer, std::size_t bytes);
void check_context(const Context& context, std::size_t workspace_bytes = 0);

inline void check_type(std::string_view name, const View& view, Types types) {
  if ((types.bits & Types::bit_of(view.dtype)) == 0) {
    bad_type(name, " has dtype ", view.dtype, ", but must be ", types);
  }
}

inline void check_same_type(std::string_view name, const View& view, std::string_view like_name,
                            const View& like) {
  if (view.dtype != like.dtype) {
    bad_type(name, " has dtype ", view.dtype, ", but ", like_name, " has ", like.dtype);
  }
}

inline void check_shape(std::string_view name, const Extents& shape, const Extents& wanted) {
  if (shape != wanted) bad_value(name, " has shape ", shape, ", but must be ", wanted);
}

inline void check_like(std::string_view name, const View& view, const Extents& shape, Types types) {
  check_type(name, view, types);
  check_shape(name, view.shape, shape);
}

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

/// The last axes of a tensor, each as the stride of `Strided` that it sets.
using LastAxes = std::initializer_list<i64 Strided::*>;

/// Checks a view and converts it. The axes before `last_axes`, two at most, are batch axes.
Strided strided_of(std::string_view name, const View& view, LastAxes last_axes, Access access);

}  // namespace rapt
