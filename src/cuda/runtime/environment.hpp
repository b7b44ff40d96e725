// Reads the process's environment: its variables, and the libraries that are opened at run time.
#pragma once

#include <dlfcn.h>

#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "core/check.hpp"

// Declares a member that points to `function`, bound from the member `library_`. CUDA's headers
// rename some functions by macro (cuCtxPushCurrent_v2), hence the two steps.
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a declarator.
#define RAPT_IMPORT(function) RAPT_IMPORT_EXPANDED(function)
#define RAPT_IMPORT_EXPANDED(function) \
  decltype(&::function) function = symbol_of<decltype(&::function)>(library_, #function)
// NOLINTEND(bugprone-macro-parentheses)

namespace rapt::cuda {

template <class Pointer>
Pointer symbol_of(void* library, const char* name) {
  if (void* symbol = dlsym(library, name)) return reinterpret_cast<Pointer>(symbol);
  fail(Error::Kind::unsupported, "Rapt needs CUDA 12 or later, but the installed one lacks ", name);
}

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
