#include "cuda/runtime/status.hpp"

#include <rapt/status.hpp>

#include "core/check.hpp"

namespace rapt {

std::int32_t* status_word(Device device) {
  static std::int32_t cpu_word = 0;
  if (device.kind == Device::Kind::cpu) return &cpu_word;
#if RAPT_WITH_CUDA
  return cuda::status_word(device.index);
#else
  fail(Error::Kind::unsupported, "device is cuda:", device.index,
       ", but this copy of Rapt was built without CUDA");
#endif
}

}  // namespace rapt
