// The cross-entropy loss of logits against class indices, in float32.
//
// Forward reads the logits once. Backward reads them again and writes their gradient. Views may
// have any strides. No call allocates device memory or synchronises. On a GPU, the first call for a
// set of types, options and layouts compiles a kernel. Results repeat bit for bit on one device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include <rapt/error.hpp>
#include <rapt/tensor.hpp>

namespace rapt {

enum class Reduction : std::uint8_t {
  none,
  sum,
  mean,  ///< Divides by the sum of the targets' weights, over the rows that are not ignored.
};

struct CrossEntropyInputs {
  View logits;                   ///< (..., C): float16, bfloat16 or float32.
  View target;                   ///< (...): int32 or int64.
  std::optional<View> weight{};  ///< (C), of any of the three float types: one for each class.
};

struct CrossEntropyOptions {
  Device device{};
  Reduction reduction = Reduction::mean;
  /// A row with this target has a loss and a gradient of 0, and its logits are not read.
  std::int64_t ignore_index = -100;
  double label_smoothing = 0;       ///< From 0 to 1.
  std::optional<double> softcap{};  ///< A logit x counts as softcap * tanh(x / softcap).
  /// Adds z_loss * logsumexp(row)^2, times the target's weight, to the loss of each row.
  double z_loss = 0;
};

/// What forward writes.
struct CrossEntropyOutputs {
  View loss;  ///< float32. With `Reduction::none` it has the shape of `target`, else no axis.
  /// `cross_entropy_saved_bytes` of memory, which backward reads. Leave it null in inference.
  Buffer saved{};
};

/// Backward reads `dloss` and writes `dlogits`. Each has the shape and type of its tensor.
struct CrossEntropyGradients {
  View dloss;
  View dlogits;
};

// These two read only shapes and types.
RAPT_API std::size_t cross_entropy_saved_bytes(const CrossEntropyInputs& inputs);
/// For forward. Backward needs no workspace.
RAPT_API std::size_t cross_entropy_workspace_bytes(const CrossEntropyInputs& inputs,
                                                   const CrossEntropyOptions& options);

/// A target that is neither a class nor `ignore_index` is an error. The CPU throws, and writes
/// nothing. A GPU makes that row's loss and gradient NaN, and reports it as <rapt/status.hpp>
/// describes.
RAPT_API void cross_entropy(const CrossEntropyInputs& inputs, const CrossEntropyOutputs& outputs,
                            const CrossEntropyOptions& options, const Context& context = {});

/// `inputs` and `options` are those of the forward call that filled `saved`.
RAPT_API void cross_entropy_backward(const CrossEntropyInputs& inputs, const Buffer& saved,
                                     const CrossEntropyGradients& gradients,
                                     const CrossEntropyOptions& options,
                                     const Context& context = {});

}  // namespace rapt
