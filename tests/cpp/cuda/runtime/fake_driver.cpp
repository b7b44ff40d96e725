#include "fake_driver.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <string_view>
#include <utility>

struct CUctx_st {};
struct CUmod_st {};
struct CUfunc_st {};

namespace {

std::array<CUctx_st, fake::kArchitectures.size()> contexts;
thread_local std::vector<CUcontext> context_stack;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult valid_if(bool condition) { return condition ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

template <class T, class U>
CUresult answer(T* result, U value) {
  *result = value;
  return CUDA_SUCCESS;
}

}  // namespace

fake::State& fake::state() {
  static State state;
  return state;
}

int fake::current_device() {
  return context_stack.empty() ? -1 : static_cast<int>(context_stack.back() - contexts.data());
}

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return answer(version, 13000); }
CUresult cuGetErrorString(CUresult /*error*/, const char** text) { return answer(text, "refused"); }
CUresult cuDeviceGetCount(int* count) { return answer(count, static_cast<int>(contexts.size())); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return answer(device, ordinal); }

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  std::snprintf(name, size, "Card %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return answer(value, fake::kArchitectures.at(device) / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return answer(value, fake::kArchitectures.at(device) % 10);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return answer(value, fake::kSharedBytes);
    default:
      return answer(value, 1);
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return answer(context, &contexts.at(device));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return answer(context, context_stack.empty() ? nullptr : context_stack.back());
}

CUresult cuCtxPushCurrent(CUcontext context) {
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = context_stack.back();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  fake::State& state = fake::state();
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (state.capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) {
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  if (state.loads_to_refuse > 0) {
    --state.loads_to_refuse;
    return CUDA_ERROR_INVALID_IMAGE;
  }
  ++state.loads;
  state.loaded_ptx = std::string_view(static_cast<const char*>(image)).starts_with("//");
  static CUmod_st only_module;
  return answer(module, &only_module);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule /*module*/, const char* /*name*/) {
  static CUfunc_st only_function;
  return answer(function, &only_function);
}

CUresult cuFuncSetAttribute(CUfunction /*function*/, CUfunction_attribute /*which*/, int value) {
  return valid_if(value <= fake::kSharedBytes);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction /*function*/, void** params,
                          void** /*extra*/) {
  fake::state().launches.push_back({
      .device = fake::current_device(),
      .config = *config,
      .attributes = {config->attrs, config->attrs + config->numAttrs},
      .first_word = *static_cast<const int*>(params[0]),
  });
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction /*function*/,
                                      const CUlaunchConfig* /*config*/) {
  return answer(clusters, 1);
}

CUresult cuMemHostAlloc(void** data, size_t bytes, unsigned /*flags*/) {
  return answer(data, std::malloc(bytes));
}

CUresult cuMemsetD8Async(CUdeviceptr data, unsigned char /*value*/, size_t bytes,
                         CUstream /*stream*/) {
  return valid_if(data != 0 && bytes != 0);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* /*map*/, CUtensorMapDataType /*type*/, cuuint32_t rank,
                                void* data, const cuuint64_t* /*extents*/,
                                const cuuint64_t* strides, const cuuint32_t* /*box*/,
                                const cuuint32_t* /*steps*/, CUtensorMapInterleave /*interleave*/,
                                CUtensorMapSwizzle /*swizzle*/,
                                CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill /*fill*/) {
  const auto aligned = [](std::uint64_t bytes) { return bytes % 16 == 0; };
  return valid_if(aligned(reinterpret_cast<std::uintptr_t>(data)) &&
                  std::ranges::all_of(std::span(strides, rank - 1), aligned));
}
