#include "memory.hpp"

#include <cstring>
#include <stdexcept>
#include <string>

#ifdef WITH_CUDA_RUNTIME
#include <cuda_runtime_api.h>
#endif

namespace {

bool is_cpu(rapt::Device device) { return device.kind == rapt::Device::Kind::cpu; }

#ifdef WITH_CUDA_RUNTIME

void check(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
  }
}

int gpu_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

std::shared_ptr<void> gpu_allocate(std::size_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes));
  return {data, cudaFree};
}

void gpu_copy(void* to, const void* from, std::size_t bytes) {
  check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}

void gpu_synchronize() { check(cudaDeviceSynchronize()); }

#else

[[noreturn]] void refuse() {
  throw std::runtime_error("--device is cuda, but this program was built without the CUDA toolkit");
}

int gpu_count() { return 0; }
std::shared_ptr<void> gpu_allocate(std::size_t /*bytes*/) { refuse(); }
void gpu_copy(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) { refuse(); }
void gpu_synchronize() { refuse(); }

#endif

}  // namespace

bool has_gpu() { return gpu_count() > 0; }

void synchronize(rapt::Device device) {
  if (!is_cpu(device)) gpu_synchronize();
}

Memory::Memory(rapt::Device device, std::size_t bytes)
    : device_(device),
      bytes_(bytes),
      data_(is_cpu(device) ? std::shared_ptr<std::byte[]>(new std::byte[bytes])
                           : gpu_allocate(bytes)) {}

void Memory::upload(const void* from) { copy(data_.get(), from); }

void Memory::download(void* to) const { copy(to, data_.get()); }

void Memory::copy(void* to, const void* from) const {
  if (is_cpu(device_)) {
    std::memcpy(to, from, bytes_);
  } else {
    gpu_copy(to, from, bytes_);
  }
}
