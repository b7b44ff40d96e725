// Compiles, loads and launches kernels. Nothing outside runtime/ touches the driver or NVRTC.
//
// A kernel is one .cu file and one configuration: a struct without padding that host and device
// both include. The struct names its file in `kSource` and its entry point in `kEntry`, and has
// `threads()` and `shared_bytes()`; an auxiliary kernel, one of the small ones around the main
// kernels, has just `kThreads`. The file reads it with `kConfig = RAPT_CONFIG(ForwardConfig)`, so a
// configuration reaches the compiler as plain words, with no text to format or to get wrong. It may
// have a base class, but no deeper hierarchy: NVRTC 13.0's bit cast would read wrong values.
#pragma once

#include <bit>
#include <cstddef>
#include <span>
#include <type_traits>
#include <vector>

#include "cuda/kernels/tiles/tile_shape.hpp"
#include "cuda/runtime/limits.hpp"
#include "rules/strided.hpp"

namespace rapt::cuda {

/// Throws if the driver is missing or too old, or if there is no such device. A named GPU
/// (limits.hpp) needs no driver: it has no queue, and its kernels only go to the disk cache.
DeviceLimits limits_of(int device);

struct KernelSpec {
  const char* source;
  const char* entry;
  std::span<const std::byte> config;
  int threads;
  int shared_bytes;
  bool auxiliary = false;  ///< Tests can delay such a kernel, with RAPT_CUDA_DELAY_US.
  u64 program = 0;  ///< The id of the nodes of its score program, which the configuration repeats.
};

/// The result borrows from `config`.
template <class Config>
KernelSpec spec_of(const Config& config) {
  static_assert(std::has_unique_object_representations_v<Config> && sizeof(Config) % 4 == 0,
                "a configuration is keyed by its bytes, so it must not have padding");
  const auto bytes = std::as_bytes(std::span(&config, 1));
  u64 program = 0;
  if constexpr (requires { config.threads(), config.scores; })
    program = std::bit_cast<u64>(config.scores.program.id);
  if constexpr (requires { config.program; }) program = std::bit_cast<u64>(config.program.id);
  if constexpr (requires { config.threads(); }) {
    return {Config::kSource,       Config::kEntry, bytes,  config.threads(),
            config.shared_bytes(), false,          program};
  } else {
    return {Config::kSource, Config::kEntry, bytes, Config::kThreads, 0, true, program};
  }
}

/// A `KernelSpec` that owns its configuration.
class OwnedSpec {
 public:
  explicit OwnedSpec(const KernelSpec& spec)
      : spec_(spec), config_(spec.config.begin(), spec.config.end()) {}

  [[nodiscard]] KernelSpec spec() const {
    KernelSpec spec = spec_;
    spec.config = config_;
    return spec;
  }

 private:
  KernelSpec spec_;
  std::vector<std::byte> config_;
};

/// A loaded kernel. It lives as long as the process, since unloading would break CUDA graphs.
struct Kernel;

/// From memory, else from the disk cache, else compiled. Thread-safe; a hit does not allocate.
const Kernel& load_kernel(int device, const KernelSpec& spec);

/// Loads several, and compiles in parallel those that need it.
void load_kernels(int device, std::span<const KernelSpec> specs);

/// How many clusters of this many CTAs the GPU holds at once. Needs compute capability 9.0.
int resident_clusters(int device, const KernelSpec& spec, int cluster);

struct LaunchOptions {
  unsigned blocks = 1;   ///< CTAs in the grid.
  unsigned cluster = 1;  ///< CTAs in a cluster.
  /// Programmatic dependent launch: the kernel may start before the previous one ends, and waits
  /// for that one itself. Ignored before compute capability 9.0.
  bool early = false;
};

/// Throws if `word`, the `status_word` of `device`, is set, and clears it. It does not wait.
void throw_if_set(std::int32_t* word, int device);

class Driver;

/// Makes a context of one GPU current on this thread while it lives.
class CurrentContext {
 public:
  enum class Choice : u8 {
    /// The one that is current if it belongs to that GPU, and otherwise the primary one. Each
    /// context, green ones included, has its own null stream, so work has to stay in the caller's.
    callers,
    primary,
  };

  CurrentContext(int device, Choice choice);
  ~CurrentContext();
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;

 private:
  const Driver* pushed_on_ = nullptr;  ///< Null if the right context was current already.
};

/// Queues work on one stream, in the caller's context if that belongs to the device.
class Queue {
 public:
  Queue(int device, void* stream)
      : context_(device, CurrentContext::Choice::callers), stream_(stream) {}

  /// `params` points to the one struct that every kernel takes. A launch of no CTAs does nothing.
  void launch(const Kernel& kernel, const void* params, const LaunchOptions& options) const;
  void clear(void* data, std::size_t bytes) const;

 private:
  CurrentContext context_;
  void* stream_;
};

/// A tiled TMA tensor map of rank 4, innermost axis first. Elements out of range load as zero.
struct TensorMapSpec {
  const void* data;
  int element_bytes;
  u64 extents[4];
  u64 byte_strides[3];  ///< Of axes 1 to 3.
  u32 box[4];
  int swizzle_bytes;  ///< 64 or 128.

  bool operator==(const TensorMapSpec&) const = default;
};

/// Needs a live `Queue`.
TensorMap encode_tensor_map(const TensorMapSpec& spec);

}  // namespace rapt::cuda
