// A status word is pinned host memory, which the GPU reaches under the same address. So clearing
// it needs no stream, and nothing about it ends up inside a graph that is being captured.
#include "cuda/runtime/status.hpp"

#include <map>
#include <mutex>

#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

std::int32_t* status_word(int device) {
  static std::mutex mutex;
  static std::map<int, std::int32_t*> words;

  const std::scoped_lock lock(mutex);
  std::int32_t*& word = words[device];
  if (word == nullptr) {
    const Driver& driver = Driver::get();
    const RelaxedCapture relaxed;
    const Queue makes_context_current(device, nullptr);
    void* memory = nullptr;
    driver.check(driver.cuMemHostAlloc(&memory, sizeof(*word), CU_MEMHOSTALLOC_DEVICEMAP),
                 "allocating a status word");
    word = static_cast<std::int32_t*>(memory);
    *word = 0;
  }
  return word;
}

}  // namespace rapt::cuda
