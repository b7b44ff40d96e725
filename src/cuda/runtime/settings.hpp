// Reads environment variables.
#pragma once

#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "core/check.hpp"

namespace rapt::cuda {

/// Empty if it is not set.
inline std::string_view setting(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

/// A number up to 65535. Throws for anything else, with `units` in the message.
inline int integer_setting(const char* name, const char* units, std::uint16_t if_unset) {
  const std::string_view text = setting(name);
  std::uint16_t value = if_unset;
  const auto [end, failure] = std::from_chars(text.begin(), text.end(), value);
  if (!text.empty() && (failure != std::errc{} || end != text.end())) {
    fail(Error::Kind::value, name, " is '", text, "', but must be a number of ", units);
  }
  return value;
}

}  // namespace rapt::cuda
