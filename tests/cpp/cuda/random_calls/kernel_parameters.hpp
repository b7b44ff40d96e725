#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace random_calls {

/// A copy of the parameter of the kernel in `source`, with zeros for its padding and unset maps.
std::vector<std::uint64_t> read_parameter(const std::string& source,
                                          std::span<const std::uint32_t> configuration,
                                          const void* parameter);

}  // namespace random_calls
