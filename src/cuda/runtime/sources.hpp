// The device code that the library carries as text.
#pragma once

#include <span>

namespace rapt::cuda {

struct SourceFile {
  const char* path;  ///< As an #include names it.
  const char* text;
};

/// The files that kernels are compiled from. The build generates the definition.
std::span<const SourceFile> embedded_sources();

}  // namespace rapt::cuda
