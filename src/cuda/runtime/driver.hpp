// The CUDA driver, opened on first use, and the GPUs that it reports.
#pragma once

#include <cuda.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/runtime/context.hpp"
#include "cuda/runtime/limits.hpp"
#include "cuda/runtime/shared_library.hpp"

namespace rapt::cuda {

class Driver {
  void* library_;

 public:
  /// Throws if the driver is missing or too old, or finds no GPU.
  static const Driver& get();

  [[nodiscard]] int count() const { return static_cast<int>(gpus_.size()); }
  [[nodiscard]] std::string name(int device) const;
  /// Throws for a GPU that does not exist or that Rapt does not support.
  [[nodiscard]] const DeviceLimits& limits(int device) const { return gpu(device).limits; }
  [[nodiscard]] CUdevice handle(int device) const { return gpu(device).handle; }
  [[nodiscard]] CUcontext primary_context(int device) const;
  /// Null until status.cpp has allocated it.
  [[nodiscard]] std::atomic<std::int32_t*>& status_word(int device) const;
  /// The newest major version of CUDA whose code this driver loads.
  [[nodiscard]] int major_version() const;

  void check(CUresult result, std::string_view action) const {
    if (result != CUDA_SUCCESS) fail(result, action);
  }
  [[noreturn]] void fail(CUresult result, std::string_view action) const;

  RAPT_IMPORT(cuCtxGetCurrent);
  RAPT_IMPORT(cuCtxGetDevice);
  RAPT_IMPORT(cuCtxPopCurrent);
  RAPT_IMPORT(cuCtxPushCurrent);
  RAPT_IMPORT(cuCtxSynchronize);
  RAPT_IMPORT(cuDeviceGet);
  RAPT_IMPORT(cuDeviceGetAttribute);
  RAPT_IMPORT(cuDeviceGetCount);
  RAPT_IMPORT(cuDeviceGetName);
  RAPT_IMPORT(cuDevicePrimaryCtxRetain);
  RAPT_IMPORT(cuDriverGetVersion);
  RAPT_IMPORT(cuGetErrorString);
  RAPT_IMPORT(cuInit);
  RAPT_IMPORT(cuKernelGetFunction);
  RAPT_IMPORT(cuKernelSetAttribute);
  RAPT_IMPORT(cuLaunchKernelEx);
  RAPT_IMPORT(cuLibraryGetKernel);
  RAPT_IMPORT(cuLibraryLoadData);
  RAPT_IMPORT(cuMemHostAlloc);
  RAPT_IMPORT(cuMemsetD8Async);
  RAPT_IMPORT(cuOccupancyMaxActiveClusters);
  RAPT_IMPORT(cuTensorMapEncodeTiled);
  RAPT_IMPORT(cuThreadExchangeStreamCaptureMode);

 private:
  struct Gpu {
    CUdevice handle = 0;
    DeviceLimits limits;
    /// Retained on first use, since a context takes memory on a GPU that may never be asked for.
    mutable std::atomic<CUcontext> context = nullptr;
    mutable std::atomic<std::int32_t*> status_word = nullptr;
  };

  Driver();
  [[nodiscard]] const Gpu& gpu(int device) const;

  std::vector<Gpu> gpus_;
};

/// Lets this thread load code or allocate while it, or any other, is capturing a CUDA graph.
class RelaxedCapture {
 public:
  RelaxedCapture() { exchange(); }
  ~RelaxedCapture() { exchange(); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  void exchange() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }

  const Driver& driver_ = Driver::get();
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace rapt::cuda
