#pragma once

#include <cstdint>

namespace rapt::cuda {

/// The GPU's half of `rapt::status_word`.
std::int32_t* status_word(int device);

}  // namespace rapt::cuda
