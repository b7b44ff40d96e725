#include "fake_driver.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <span>
#include <sstream>
#include <string_view>
#include <utility>

struct CUstream_st {};

struct CUctx_st {
  int device;
  int multiprocessors;
  CUstream_st stream{};
};

struct CUmod_st {
  std::string source;
  std::vector<std::uint32_t> configuration;
  CUcontext context = nullptr;  ///< Null for a library.
};

/// A `CUkernel` points to one too, since a launch takes either.
struct CUfunc_st {
  const CUmod_st* module;
  std::string entry;
  CUcontext context;  ///< Null for a `CUkernel`.
};

namespace {

std::mutex mutex;  ///< Guards the four containers below.
std::list<CUctx_st> contexts;
std::map<int, CUcontext> primary_contexts;
std::list<CUmod_st> modules;
std::list<CUfunc_st> functions;

thread_local std::vector<CUcontext> context_stack;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult valid_if(bool condition) { return condition ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

template <class T, class U>
CUresult answer(T* result, U value) {
  *result = value;
  return CUDA_SUCCESS;
}

const fake::Gpu& gpu(int device) { return fake::state().gpus.at(device); }

CUcontext current_context() { return context_stack.empty() ? nullptr : context_stack.back(); }

/// The caller holds the mutex.
CUcontext new_context(int device, int multiprocessors) {
  return &contexts.emplace_back(CUctx_st{device, multiprocessors});
}

CUcontext context_of(CUstream stream) {
  const std::scoped_lock lock(mutex);
  for (CUctx_st& context : contexts) {
    if (stream == &context.stream) return &context;
  }
  return current_context();
}

CUresult load(CUmodule* result, std::string_view image, CUcontext context) {
  fake::State& state = fake::state();
  if (state.capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) {
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  if (state.loads_to_refuse > 0) {
    --state.loads_to_refuse;
    return CUDA_ERROR_INVALID_IMAGE;
  }
  ++state.loads;
  state.loaded_ptx = image.starts_with("//");

  CUmod_st module{.context = context};
  if (image.starts_with(fake::kImageHeader)) {
    std::istringstream words{std::string(image.substr(std::strlen(fake::kImageHeader)))};
    words >> module.source;
    for (std::uint32_t word = 0; words >> word;) module.configuration.push_back(word);
  }
  const std::scoped_lock lock(mutex);
  return answer(result, &modules.emplace_back(std::move(module)));
}

CUfunction new_function(const CUmod_st* module, const std::string& entry, CUcontext context) {
  const std::scoped_lock lock(mutex);
  return &functions.emplace_back(CUfunc_st{module, entry, context});
}

constexpr int kChecksumWord = 15;

cuuint64_t checksum(const CUtensorMap& map) {
  return std::hash<std::string_view>{}({reinterpret_cast<const char*>(&map.opaque[1]),
                                        (kChecksumWord - 1) * sizeof(cuuint64_t)}) >>
         8;
}

fake::Launch new_launch(const std::string& entry, CUstream stream) {
  return {.device = fake::current_device(),
          .context = current_context(),
          .entry = entry,
          .config = {.hStream = stream}};
}

}  // namespace

namespace fake {

bool Launch::is_programmatic() const {
  return std::ranges::any_of(attributes, [](const CUlaunchAttribute& attribute) {
    return attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
           attribute.value.programmaticStreamSerializationAllowed != 0;
  });
}

State& state() {
  static State state;
  return state;
}

bool is_encoded(const CUtensorMap& map) { return map.opaque[kChecksumWord] == checksum(map); }

int current_device() { return context_stack.empty() ? -1 : current_context()->device; }

CallersContext::CallersContext(int device, int multiprocessors) {
  const std::scoped_lock lock(mutex);
  context_ = new_context(device, multiprocessors);
  context_stack.push_back(context_);
}

CallersContext::~CallersContext() { context_stack.pop_back(); }

CUstream CallersContext::stream() const { return &context_->stream; }

}  // namespace fake

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return answer(version, 13000); }
CUresult cuGetErrorString(CUresult /*error*/, const char** text) { return answer(text, "refused"); }
CUresult cuDeviceGetCount(int* count) {
  return answer(count, static_cast<int>(fake::state().gpus.size()));
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return answer(device, ordinal); }

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  std::snprintf(name, size, "Card %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return answer(value, gpu(device).architecture / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return answer(value, gpu(device).architecture % 10);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return answer(value, gpu(device).shared_bytes);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return answer(value, gpu(device).multiprocessors);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return answer(value, gpu(device).l2_bytes);
    default:
      return answer(value, 1);
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  const std::scoped_lock lock(mutex);
  CUcontext& primary = primary_contexts[device];
  if (primary == nullptr) primary = new_context(device, gpu(device).multiprocessors);
  return answer(context, primary);
}

CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, current_context()); }

CUresult cuCtxGetDevice(CUdevice* device) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  return answer(device, fake::current_device());
}

CUresult cuCtxSynchronize() {
  return context_stack.empty() ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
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
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  return load(module, static_cast<const char*>(image), current_context());
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return answer(function, new_function(module, name, module->context));
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option* /*jit_options*/,
                           void** /*jit_values*/, unsigned /*jit_count*/,
                           CUlibraryOption* /*options*/, void** /*values*/, unsigned /*count*/) {
  CUmodule module = nullptr;
  const CUresult result = load(&module, static_cast<const char*>(image), nullptr);
  *library = reinterpret_cast<CUlibrary>(module);
  return result;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  CUfunction function = new_function(reinterpret_cast<CUmodule>(library), name, nullptr);
  return answer(kernel, reinterpret_cast<CUkernel>(function));
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  const CUfunc_st& unbound = *reinterpret_cast<CUfunction>(kernel);
  return answer(function, new_function(unbound.module, unbound.entry, current_context()));
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute /*which*/, int value) {
  if (function->context == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  return valid_if(value <= gpu(function->context->device).shared_bytes);
}

CUresult cuKernelSetAttribute(CUfunction_attribute /*which*/, int value, CUkernel /*kernel*/,
                              CUdevice device) {
  return valid_if(value <= gpu(device).shared_bytes);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** params,
                          void** /*extra*/) {
  CUcontext context = context_of(config->hStream);
  if (context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (function->context != nullptr && function->context != context) {
    return CUDA_ERROR_INVALID_HANDLE;
  }
  fake::State& state = fake::state();
  fake::Launch launch = new_launch(function->entry, config->hStream);
  launch.source = function->module->source;
  launch.configuration = function->module->configuration;
  launch.config = *config;
  launch.config.attrs = nullptr;
  launch.attributes.assign(config->attrs, config->attrs + config->numAttrs);
  launch.first_word = *static_cast<const int*>(params[0]);
  if (state.read_parameters) launch.parameters = state.read_parameters(launch, params[0]);
  state.launches.push_back(std::move(launch));
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction /*function*/,
                                      const CUlaunchConfig* config) {
  CUcontext context = context_of(config->hStream);
  if (context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  return answer(clusters, context->multiprocessors / static_cast<int>(config->gridDimX));
}

CUresult cuMemHostAlloc(void** data, size_t bytes, unsigned /*flags*/) {
  return answer(data, std::malloc(bytes));
}

CUresult cuMemsetD8Async(CUdeviceptr data, unsigned char value, size_t bytes, CUstream stream) {
  if (data == 0 || bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  fake::Launch launch = new_launch(fake::kMemset, stream);
  launch.parameters = {data, bytes, value};
  fake::state().launches.push_back(std::move(launch));
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* data, const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* /*steps*/,
                                CUtensorMapInterleave /*interleave*/, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (rank < 1 || rank > 4) return CUDA_ERROR_NOT_SUPPORTED;
  *map = {};
  cuuint64_t* word = map->opaque;
  *word++ = reinterpret_cast<std::uintptr_t>(data);
  word = std::copy_n(extents, rank, word);
  word = std::copy_n(strides, rank - 1, word);
  word = std::copy_n(box, rank, word);
  *word = type << 24 | swizzle << 16 | promotion << 8 | fill;
  map->opaque[kChecksumWord] = checksum(*map);

  const auto aligned = [](std::uint64_t bytes) { return bytes % 16 == 0; };
  return valid_if(aligned(map->opaque[0]) &&
                  std::ranges::all_of(std::span(strides, rank - 1), aligned));
}
