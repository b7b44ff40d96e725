// The CUDA driver, opened on first use, and the GPUs that it reports.
#pragma once

#include <cuda.h>

#include <atomic>
#include <cstdint>
#include <vector>

#include "core/check.hpp"
#include "cuda/runtime/environment.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

class Driver {
  void* library_;

 public:
  struct Gpu {
    CUdevice handle = 0;
    DeviceLimits limits;
    /// Retained on first use, since a context takes memory on a GPU that may never be asked for.
    mutable std::atomic<CUcontext> primary_context = nullptr;
    mutable std::atomic<std::int32_t*> status_word = nullptr;  ///< See status.cpp.
  };

  std::vector<Gpu> gpus;  ///< Also those that Rapt does not support.
  int major_version = 0;  ///< The newest major version of CUDA whose code this driver loads.

  /// Throws if the driver is missing or too old, or finds no GPU.
  static const Driver& get();

  /// Throws for a GPU that does not exist or that Rapt does not support.
  [[nodiscard]] const Gpu& gpu(int device) const;

  /// Throws unless `result` is success. The parts of `action` say what was being done.
  void check(CUresult result, const auto&... action) const {
    if (result == CUDA_SUCCESS) return;
    const char* reason = nullptr;
    cuGetErrorString(result, &reason);
    fail(Error::Kind::runtime, "CUDA error ", result, " (", reason == nullptr ? "unknown" : reason,
         ") while ", action...);
  }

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
  Driver();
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
