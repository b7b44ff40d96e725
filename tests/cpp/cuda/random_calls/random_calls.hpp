// Seeded random calls through the public API, for checks that need no GPU.
//
// On a GPU they run on the stand-in driver and the stand-in NVRTC, so nothing is compiled, and each
// tensor is a range of addresses that no memory backs. The first one points RAPT_NVRTC and
// RAPT_CACHE_DIR away from the real ones for the rest of the process. On the CPU the problems are
// small and the tensors real. None of this is thread-safe.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include <rapt/tensor.hpp>

#include "../runtime/fake_driver.hpp"

namespace random_calls {

/// `rapt::Device::cuda(i)` is the i-th of these.
inline constexpr std::array kGpus{fake::kH100, fake::kA100, fake::kA40};

/// The addresses from the first byte of a tensor or buffer to its last. On a GPU, two ranges are
/// far apart, and no count, stride or scale looks like an address in one.
struct Range {
  std::string name;  ///< As in the public API, such as "q", "dbias", "workspace" or "status".
  std::uintptr_t begin = 0;
  std::size_t bytes = 0;
  bool writable = false;  ///< By this call.

  /// The end counts, since an empty part of a buffer may lie there.
  [[nodiscard]] bool holds(std::uint64_t address) const { return address - begin <= bytes; }
};

struct Call {
  std::string operation;  ///< Such as "attention forward", "norm backward" or "append_kv".
  std::string problem;    ///< The options, and each tensor's type, shape and layout.
  std::vector<Range> ranges;
  /// Kernels and memsets, in order. `Launch::parameters` is the whole of a kernel's parameter with
  /// its padding zeroed, so each pointer and each tensor map's address is one of those words.
  std::vector<fake::Launch> launches;

  /// Null for a word that is no address in any range.
  [[nodiscard]] const Range* range_of(std::uint64_t word) const;
};

/// Every problem is valid, so this is a fault of the library's. The message describes the problem.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Draws one problem and runs its calls, such as `pack_mask`, forward and backward. `visit` sees
/// each one as it returns. The seed and the kind of device alone decide the problem. One seed in
/// ten has a merge as a second problem, one a rotary embedding, and one a cross-entropy loss.
void run(std::uint64_t seed, rapt::Device device, const std::function<void(const Call&)>& visit);

/// A launch on one line, with each address written as a range's name and an offset.
std::string describe(const Call& call, const fake::Launch& launch);

}  // namespace random_calls
