// Chooses the kernels for an attention problem, and how their work is divided. All of it is a pure
// function of the problem and the device's limits.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/problem.hpp"
#include "cuda/families/hopper/forward/config.hpp"
#include "cuda/kernels/passes/cache_config.hpp"
#include "cuda/kernels/passes/config.hpp"
#include "cuda/families/portable/config.hpp"
#include "cuda/plan/backward.hpp"
#include "cuda/families/decode/plan.hpp"
#include "cuda/families/short/plan.hpp"
#include "cuda/plan/work.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

using ForwardKernel = std::variant<hopper::ForwardConfig, hopper::Float32ForwardConfig,
                                   hopper::WideConfig, portable::ForwardConfig>;

struct ForwardChoice {
  ForwardKernel kernel;
  TiledWork work;
  int column_blocks = 1;  ///< One launch for each.
  Tail tail{};            ///< Without its pointers.
  MergePartsConfig merge{};
  KeyOrder order{};
};

/// The kernels for inputs in a given number of planes: see kernels/tiles/planes.cuh.
struct KernelSet {
  int planes = 1;
  std::array<SplitConfig, 2> splits;  ///< For rows as wide as q, and as v.
  ForwardChoice forward;
  std::optional<ForwardChoice> forward_with_lse{};  ///< If such calls need another kernel.
  std::optional<BackwardChoice> backward{};
};

inline constexpr IndexConfig kIndexConfig;
inline constexpr SortTailConfig kSortTailConfig;
inline constexpr PackMaskConfig kPackMaskConfig;
inline constexpr std::array kCopyConfigs{
    CopyConfig{.element_bytes = 1}, CopyConfig{.element_bytes = 2}, CopyConfig{.element_bytes = 4}};
inline constexpr CheckPagesConfig kCheckPagesConfig;

struct AttentionChoice {
  KernelSet usual{};
  /// For float32 inputs whose range is too wide for `usual`. The device decides which set runs.
  std::optional<KernelSet> wide_range{};
  /// For the sequences with few queries. If that is all of them, `usual` does not run.
  std::optional<DecodeChoice> decode;
  /// For the sequences with few keys. Where that is all of them, that pass of `usual` does not run.
  ShortChoice few_keys{};
  bool indexes = false;
  bool checks_pages = false;
  bool packs_mask = false;
  bool copies = false;  ///< Even contiguous tensors, since some rows are no multiple of 8 long.

  [[nodiscard]] bool only_decodes() const { return decode && decode->takes_all(); }
  /// Whether backward may read `saved`.
  [[nodiscard]] bool saves() const { return few_keys.saves || few_keys.only; }
  [[nodiscard]] bool runs_usual_forward() const {
    return !only_decodes() && !few_keys.does_all_forward();
  }

  /// All that contiguous tensors need. The specs borrow from this choice.
  [[nodiscard]] std::vector<KernelSpec> kernels() const;
};

/// Throws `Error::Kind::unsupported` if no kernel can run the problem on this device.
AttentionChoice choose_attention(const Problem& problem, const DeviceLimits& limits);

std::string describe(const AttentionChoice& choice, const Problem& problem,
                     const DeviceLimits& limits);

}  // namespace rapt::cuda
