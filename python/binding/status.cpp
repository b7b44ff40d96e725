// The status words behind `rapt.check_errors`.
#include "status.hpp"

#include <nanobind/stl/vector.h>

#include <atomic>
#include <map>
#include <vector>

#include <rapt/status.hpp>

#include "module.hpp"

namespace rapt::python {
namespace {

// The status words that calls have been given, by GPU index, with -1 for the CPU. The GIL guards
// it.
std::map<int, std::int32_t*> watched_words;

std::vector<int> watched_devices() {
  std::vector<int> devices;
  for (const auto& [device, word] : watched_words) {
    if (word != nullptr) devices.push_back(device);
  }
  return devices;
}

bool take_status(int device) { return std::atomic_ref(*watched_words.at(device)).exchange(0) != 0; }

}  // namespace

std::int32_t* watch_status(Device device) {
  std::int32_t*& word = watched_words[device.kind == Device::Kind::cpu ? -1 : device.index];
  if (word == nullptr) word = status_word(device);
  return word;
}

void bind_status(nanobind::module_& module) {
  module.def("watched_devices", &watched_devices);
  module.def("take_status", &take_status);
}

}  // namespace rapt::python
