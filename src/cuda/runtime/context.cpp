#include "cuda/runtime/context.hpp"

#include <string>

#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/named_gpus.hpp"

namespace rapt::cuda {

CurrentContext::CurrentContext(int device, Choice choice) {
  if (const NamedGpu* named = named_gpu_at(device)) {
    throw Error(Error::Kind::value, "device is the named GPU '" + std::string(named->name) +
                                        "', which only compiles; to run, use Device::cuda");
  }
  const Driver& driver = Driver::get();
  CUcontext primary = driver.primary_context(device);
  CUcontext current = nullptr;  // A thread of autograd may have none.
  driver.check(driver.cuCtxGetCurrent(&current), "reading the current context");
  if (current == primary) return;
  if (current != nullptr && choice == Choice::callers) {
    CUdevice owner = 0;
    driver.check(driver.cuCtxGetDevice(&owner), "reading the current context's GPU");
    if (owner == driver.handle(device)) return;
  }
  driver.check(driver.cuCtxPushCurrent(primary), "making a GPU current");
  pushed_ = true;
}

CurrentContext::~CurrentContext() {
  CUcontext popped = nullptr;
  if (pushed_) Driver::get().cuCtxPopCurrent(&popped);
}

}  // namespace rapt::cuda
