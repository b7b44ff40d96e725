// How a GPU reports bad lengths, offsets and pages, which the host never reads.
//
// The kernel fills the affected rows with NaN and sets a word in host memory. Unless the call's
// `Context::status` names a word of the caller's, the next call on that GPU throws.
#pragma once

#include <cstdint>

#include <rapt/error.hpp>
#include <rapt/tensor.hpp>

namespace rapt {

/// Waits for the GPUs that Rapt has run on, then throws what the next call on one of them would.
RAPT_API void check_errors();

/// The word that `device` sets by default. Both it and the host can read and write the word.
///
/// It starts as 0, is cleared when its error is thrown, and lives as long as the process, so a CUDA
/// graph may hold it. The CPU's stays 0, since a call on the CPU throws at once.
RAPT_API std::int32_t* status_word(Device device);

}  // namespace rapt
