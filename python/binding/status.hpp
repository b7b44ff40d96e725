#pragma once

#include <cstdint>

#include <rapt/tensor.hpp>

namespace rapt::python {

/// The device's status word, which `rapt.check_errors` reads from now on. Needs the GIL.
std::int32_t* watch_status(Device device);

}  // namespace rapt::python
