// A stand-in for libcuda.so.1 that records what it is asked, so that loading and launching can be
// tested without a GPU. It runs nothing.
#pragma once

#include <cuda.h>

#include <array>
#include <atomic>
#include <vector>

namespace fake {

/// The compute capability of each GPU: two H100s, an A40, a T4 and one that no NVRTC knows.
inline constexpr std::array kArchitectures{90, 90, 86, 75, 990};
inline constexpr int kSharedBytes = 99 * 1024;

struct Launch {
  int device = -1;  ///< Whose context was current.
  CUlaunchConfig config{};
  std::vector<CUlaunchAttribute> attributes;
  int first_word = 0;  ///< Of the kernel's parameter.
};

struct State {
  std::atomic<int> loads = 0;
  std::atomic<int> loads_to_refuse = 0;
  std::atomic<bool> capturing = false;  ///< Loads fail unless their thread's mode is relaxed.
  std::atomic<bool> loaded_ptx = false;
  std::vector<Launch> launches;
};

State& state();

/// The GPU whose context is current on this thread, or -1.
int current_device();

}  // namespace fake
