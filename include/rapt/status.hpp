#pragma once

#include <cstdint>

#include <rapt/error.hpp>
#include <rapt/tensor.hpp>

namespace rapt {

/// A word for `Context::status` that both `device` and the host can read and write.
///
/// There is one for each device. It starts as 0 and lives as long as the process, so a CUDA graph
/// may hold it; the first call may even come during a capture. Read it after synchronising.
RAPT_API std::int32_t* status_word(Device device);

}  // namespace rapt
