// Merging partial results: those of the same queries over disjoint sets of keys.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include <rapt/attention.hpp>

namespace rapt {

/// Any number of partial results, at least one, with any strides.
struct MergeInputs {
  /// Of one shape: (..., S, H, D), (..., H, S, D) or packed (T, H, D). Each of any float type.
  std::span<const View> outs;
  /// Each as `AttentionOutputs::lse`: one float32 for a row, or three terms. With one float, a row
  /// comes out as NaN if its weights depend on the rounding of an LSE of 2^17 or more in size.
  std::span<const View> lses;
  /// None, or each as `AttentionOutputs::residual`. An output with an empty one is taken as exact.
  std::span<const Buffer> residuals{};
};

/// Each may be the very view of one input, which merges in place. No other overlap is allowed.
struct MergeOutputs {
  View out;           ///< Of any float type.
  View lse;           ///< With one term or three.
  Buffer residual{};  ///< Of a 16-bit `out`, if it is wanted.
};

/// What backward reads (`dout`, `dlse`) and writes (`douts`, `dlses`). Each has the shape and type
/// of the tensor it belongs to. The gradient of three terms is in the first; the others get 0.
struct MergeGradients {
  View dout;
  std::optional<View> dlse{};
  std::span<const View> douts;
  std::span<const View> dlses;
};

struct MergeOptions {
  Device device{};
  Layout layout = Layout::bshd;
};

/// The workspace of either pass: none on the CPU, and none for up to eight partial results.
RAPT_API std::size_t merge_workspace_bytes(std::size_t partials, Device device);

/// Attention over the union of the keys. On a GPU, each pass over up to eight partial results is
/// one launch. It never synchronises, and its first call compiles a kernel.
RAPT_API void merge(const MergeInputs& inputs, const MergeOutputs& outputs,
                    const MergeOptions& options, const Context& context = {});
RAPT_API void merge_backward(const MergeInputs& inputs, const MergeGradients& gradients,
                             const MergeOptions& options, const Context& context = {});

}  // namespace rapt
