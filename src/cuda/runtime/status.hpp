// The GPU's half of <rapt/status.hpp>.
#pragma once

#include <cstdint>

namespace rapt::cuda {

std::int32_t* status_word(int device);

/// Throws if `word`, which is that of `device`, is set, and clears it. It does not wait.
void throw_if_set(std::int32_t* word, int device);

void check_errors();

}  // namespace rapt::cuda
