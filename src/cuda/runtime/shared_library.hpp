// Binds the functions of a library that is opened at run time.
#pragma once

#include <dlfcn.h>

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

}  // namespace rapt::cuda
