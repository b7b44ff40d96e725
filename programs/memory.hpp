// Memory on the CPU or on a GPU. This is all that the program needs of the CUDA runtime.
#pragma once

#include <cstddef>
#include <memory>

#include <rapt/tensor.hpp>

bool has_gpu();

/// Waits for the work queued on `device`.
void synchronize(rapt::Device device);

class Memory {
 public:
  Memory(rapt::Device device, std::size_t bytes);

  void upload(const void* from);
  void download(void* to) const;
  [[nodiscard]] rapt::Buffer buffer() const { return {data_.get(), bytes_}; }

 private:
  void copy(void* to, const void* from) const;

  rapt::Device device_;
  std::size_t bytes_;
  std::shared_ptr<void> data_;
};
