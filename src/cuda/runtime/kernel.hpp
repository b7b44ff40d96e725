#pragma once

#include <cuda.h>

#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

/// One configuration of one kernel on one GPU.
class Kernel {
 public:
  Kernel(int device, const KernelSpec& spec);

  /// Threads that want this kernel wait for one another; those that want others do not.
  /// For a named GPU it only fills the disk cache, and the kernel never counts as loaded.
  void load();
  [[nodiscard]] bool loaded() const { return function() != nullptr; }

  /// It belongs to no context: a launch takes that of its stream, or the current one.
  [[nodiscard]] CUfunction function() const { return function_.load(); }
  [[nodiscard]] const KernelSpec& spec() const { return spec_; }
  [[nodiscard]] int architecture() const { return architecture_; }

 private:
  void compile_to_disk() const;
  [[nodiscard]] CUresult load_image(const std::string& image);

  int device_;
  int architecture_;
  std::vector<std::byte> config_;
  KernelSpec spec_;  ///< Borrows from `config_`.
  std::mutex loading_;
  std::atomic<CUfunction> function_ = nullptr;
};

}  // namespace rapt::cuda
