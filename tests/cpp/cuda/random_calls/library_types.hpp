// All that kernel_parameters.cpp must know of the library's private names. tools/compare takes this
// file from each commit that it builds, and the rest of this folder from the working tree.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "cuda/kernels/tiles/tile_shape.hpp"

namespace random_calls {

using rapt::cuda::TensorMap;

/// If the kernel's configuration chooses its parameter's type, calls `use<Type>()` and says so. No
/// kernel's does in this commit.
template <class Use>
bool with_configured_type(std::string_view /*source*/,
                          std::span<const std::uint32_t> /*configuration*/, const Use& /*use*/) {
  return false;
}

}  // namespace random_calls
