// A rotary embedding, with an optional RMS norm of each head in the same pass.
//
// Views may have any strides. No call allocates device memory or synchronises. On a GPU, the first
// call for a set of types, options and layouts compiles a kernel.
#pragma once

#include <cstddef>
#include <optional>

#include <rapt/error.hpp>
#include <rapt/tensor.hpp>

namespace rapt {

/// Each float tensor is float16, bfloat16 or float32. Only the two tables must share their type.
struct RotaryInputs {
  View x;  ///< (..., S, H, D). A packed batch is (T, H, D), with `positions`.
  /// (..., P, R): for each of P positions, the angles of a head's first 2R channels. Any further
  /// axes broadcast to those of x before S.
  View cos;
  View sin;
  /// int32 or int64, and broadcasts to (..., S). Unset: token i is at position i.
  std::optional<View> positions{};
  std::optional<View> norm_weight{};  ///< (D).
};

struct RotaryOptions {
  Device device{};
  bool interleaved = false;  ///< A pair is channels 2i and 2i + 1, in place of i and i + R.
  /// Each head is RMS-normalised first if this or `norm_weight` is given. Unset: 2^-23.
  std::optional<double> eps{};
};

/// Backward reads `dy` and writes the rest. Each has the shape and type of the tensor it belongs
/// to. All repeat bit for bit on one device.
struct RotaryGradients {
  View dy;
  View dx;
  std::optional<View> dnorm_weight{};
};

/// Turns each pair (a, b) into (a cos - b sin, b cos + a sin). y has the shape and type of x, and
/// must not overlap it. The call needs no workspace.
///
/// A position outside the tables is an error. The CPU throws, and writes nothing. A GPU gives that
/// token NaN, and reports it as <rapt/status.hpp> describes.
RAPT_API void rotary(const RotaryInputs& inputs, const View& y, const RotaryOptions& options,
                     const Context& context = {});

/// What `rotary_backward` needs for `dnorm_weight`; without that it needs none. Reads only shapes
/// and types.
RAPT_API std::size_t rotary_backward_workspace_bytes(const RotaryInputs& inputs,
                                                     const RotaryOptions& options);

/// Without a norm, the data of `inputs.x` is not read, and may be null. dx must not overlap dy.
RAPT_API void rotary_backward(const RotaryInputs& inputs, const RotaryGradients& gradients,
                              const RotaryOptions& options, const Context& context = {});

}  // namespace rapt
