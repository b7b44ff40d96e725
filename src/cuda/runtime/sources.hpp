// The device code that the library carries as text.
#pragma once

#include <span>

namespace rapt::cuda {

struct SourceFile {
  const char* path;  ///< As an #include names it.
  const char* text;
};

/// Every file under rules/ and cuda/kernels/. The build generates the definition.
std::span<const SourceFile> embedded_sources();

}  // namespace rapt::cuda
