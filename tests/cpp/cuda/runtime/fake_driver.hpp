// A stand-in for libcuda.so.1 that records what it is asked, so that loading and launching can be
// tested without a GPU. It runs nothing, and touches no device memory.
//
// A tensor map that it encodes holds its arguments as plain words. The first is the address.
#pragma once

#include <cuda.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace fake {

struct Gpu {
  int architecture;  ///< Compute capability times ten.
  int multiprocessors;
  int shared_bytes;
  int l2_bytes;
};

inline constexpr int kSharedBytes = 99 * 1024;  ///< Of the A40.
inline constexpr Gpu kA100{80, 108, 163 * 1024, 40 << 20};
inline constexpr Gpu kA40{86, 84, kSharedBytes, 6 << 20};
inline constexpr Gpu kH100{90, 132, 227 * 1024, 50 << 20};
inline constexpr Gpu kT4{75, 40, 64 * 1024, 4 << 20};
inline constexpr Gpu kUnknownToNvrtc{990, 200, kSharedBytes, 96 << 20};

/// What the stand-in NVRTC (fake_nvrtc.cpp) starts an image with. The kernel's source file and the
/// words of its configuration follow, separated by spaces.
inline constexpr const char* kImageHeader = "stand-in ";

inline constexpr const char* kMemset = "memset";

/// A kernel launch, or a memset. The entry of a memset is `kMemset`, and its parameters are its
/// address, its size in bytes and its value.
struct Launch {
  int device = -1;  ///< Whose context was current.
  CUcontext context = nullptr;
  std::string entry;
  std::string source;                        ///< Empty unless the stand-in NVRTC made the image.
  std::vector<std::uint32_t> configuration;  ///< Likewise.
  CUlaunchConfig config{};                   ///< Its `attrs` is null: see `attributes`.
  std::vector<CUlaunchAttribute> attributes;
  int first_word = 0;                     ///< Of the kernel's parameter.
  std::vector<std::uint64_t> parameters;  ///< What `State::read_parameters` returned.

  /// Whether it may start before the launch ahead of it has ended.
  [[nodiscard]] bool is_programmatic() const;
};

struct State {
  /// The library reads this list once, so a program that wants another sets it first.
  std::vector<Gpu> gpus{kH100, kH100, kA40, kT4, kUnknownToNvrtc};
  /// Copies a kernel's parameter, whose size a launch does not tell the driver. May be empty.
  std::function<std::vector<std::uint64_t>(const Launch&, const void*)> read_parameters;

  std::atomic<int> loads = 0;  ///< Of modules and libraries.
  std::atomic<int> loads_to_refuse = 0;
  std::atomic<bool> capturing = false;  ///< Loads fail unless their thread's mode is relaxed.
  std::atomic<bool> loaded_ptx = false;
  std::vector<Launch> launches;
};

State& state();

/// The GPU whose context is current on this thread, or -1.
int current_device();

/// Whether this driver made the map.
bool is_encoded(const CUtensorMap& map);

/// While it lives, a new context with some of a GPU's multiprocessors is current on this thread.
///
/// A `CUfunction` launches only in the context that it came from, and a `CUkernel` in any. A stream
/// other than that of such a context belongs to whichever context is current.
class CallersContext {
 public:
  CallersContext(int device, int multiprocessors);
  ~CallersContext();
  CallersContext(const CallersContext&) = delete;
  CallersContext& operator=(const CallersContext&) = delete;

  /// These two stay valid when the context is no longer current.
  [[nodiscard]] CUcontext handle() const { return context_; }
  [[nodiscard]] CUstream stream() const;

 private:
  CUcontext context_;
};

}  // namespace fake
