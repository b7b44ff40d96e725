// All that kernel_parameters.cpp must know of the library's private names. tools/compare takes this
// file from each commit that it builds, and the rest of this folder from the working tree.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

#include "cuda/families/wide/config.hpp"
#include "cuda/kernels/gradient_params.hpp"
#include "cuda/kernels/tiles/tile_shape.hpp"

namespace random_calls {

using rapt::cuda::TensorMap;

/// If the kernel's configuration chooses its parameter's type, calls `use<Type>()` and says so.
template <class Use>
bool with_configured_type(std::string_view source, std::span<const std::uint32_t> configuration,
                          const Use& use) {
  using rapt::cuda::hopper::WideConfig;
  if (source != WideConfig::kSource) return false;
  WideConfig config;
  std::memcpy(static_cast<void*>(&config), configuration.data(), sizeof(config));
  if (config.result == WideConfig::Result::out) {
    use.template operator()<rapt::cuda::ForwardParams>();
  } else {
    use.template operator()<rapt::cuda::BackwardParams>();
  }
  return true;
}

}  // namespace random_calls
