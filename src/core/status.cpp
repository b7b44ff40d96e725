#include "cuda/runtime/status.hpp"

#include <rapt/status.hpp>

namespace rapt {

void check_errors() { cuda::check_errors(); }

std::int32_t* status_word(Device device) {
  static std::int32_t cpu_word = 0;
  return device.kind == Device::Kind::cpu ? &cpu_word : cuda::status_word(device.index);
}

}  // namespace rapt
