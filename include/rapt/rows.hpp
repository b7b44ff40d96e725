// Softmax, layer norm and RMS norm over the last axis of a tensor.
//
// Making a plan validates, chooses kernels and compiles them. A plan is immutable, cheap to copy
// and safe to share between threads. Running it never allocates device memory or synchronises.
// Views may have any strides. A GPU plan compiles for contiguous tensors; a layout that needs
// another kernel has it compiled when it is first met.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include <rapt/error.hpp>
#include <rapt/tensor.hpp>

namespace rapt {

/// What the plans of this header have in common.
class RAPT_API RowPlan {
 public:
  [[nodiscard]] std::size_t forward_workspace_bytes() const;
  [[nodiscard]] std::size_t backward_workspace_bytes() const;

  /// Which kernels run, and how they divide the rows.
  [[nodiscard]] std::string explain() const;

 protected:
  struct State;
  explicit RowPlan(std::shared_ptr<const State> state);
  [[nodiscard]] const State& state() const { return *state_; }

 private:
  std::shared_ptr<const State> state_;
};

struct SoftmaxInputs {
  View x;                      ///< float16, bfloat16 or float32.
  std::optional<View> mask{};  ///< Boolean, and broadcasts to x. True attends.
};

struct SoftmaxOptions {
  Device device{};
  double scale = 1;
  /// x is (..., Sq, Sk), and row i sees columns 0 to i + Sk - Sq.
  bool causal = false;
  bool training = false;  ///< The backward kernels are chosen and compiled too.
};

/// Backward reads `dy` and writes `dx`. Both have the shape and type of x.
struct SoftmaxGradients {
  View dy;
  View dx;
};

/// y = softmax(scale * x) over the visible columns. Hidden columns give 0, and so does a whole row
/// that has none visible. y has the shape and type of x.
class RAPT_API SoftmaxPlan : public RowPlan {
 public:
  /// Reads only the shapes and types of `inputs`; their data may be null.
  SoftmaxPlan(const SoftmaxInputs& inputs, const SoftmaxOptions& options);

  void forward(const SoftmaxInputs& inputs, const View& y, const Context& context = {}) const;
  void backward(const View& y, const SoftmaxGradients& gradients,
                const Context& context = {}) const;
};

enum class Norm : std::uint8_t {
  layer,  ///< (x - mean(x)) / sqrt(variance(x) + eps)
  rms,    ///< x / sqrt(mean(x * x) + eps)
};

/// Each is float16, bfloat16 or float32, whatever the others are, except that x, the residual and y
/// cannot mix float16 with bfloat16.
struct NormInputs {
  View x;                          ///< (..., width).
  std::optional<View> weight{};    ///< (width).
  std::optional<View> bias{};      ///< (width).
  std::optional<View> residual{};  ///< With the shape of x. The norm is that of x + residual.
  /// A row for each sample. `scale` and `shift` have one shape: that of x, with 1s in place of the
  /// axes within a sample. For x of (B, S, width), that is (B, 1, width).
  std::optional<View> scale{};
  std::optional<View> shift{};
};

struct NormOptions {
  Device device{};
  Norm kind = Norm::layer;
  double eps = 1e-5;
  /// Forward fills `saved`, and the backward kernels are chosen and compiled too.
  bool training = false;
  bool weight_gradient = false;  ///< Backward computes `dweight`.
  bool bias_gradient = false;    ///< Backward computes `dbias`.
  /// Backward reads y in place of x, so that x need not be kept. A column whose weight is 0 has
  /// left no trace in y, and counts as having had a normalised value of 0.
  /// It cannot be combined with a scale or a shift.
  bool from_output = false;
  std::optional<DType> output_type{};  ///< That of y. By default, that of x.
  bool sum_gradient = false;           ///< Backward reads `dsum`.
  bool residual_gradient = false;      ///< Backward writes `dresidual`.
  bool scale_gradient = false;         ///< Backward computes `dscale`.
  bool shift_gradient = false;         ///< Backward computes `dshift`.

  bool operator==(const NormOptions&) const = default;
};

/// What forward writes and backward reads.
struct NormOutputs {
  View y;  ///< With the shape of x.
  /// `saved_bytes()` of memory, when training: for each row, two floats, its mean and the inverse
  /// of its deviation.
  Buffer saved{};
  /// x + residual, if there is a residual. It has their type, or float32 if their types differ.
  std::optional<View> sum{};
};

/// Backward reads `dy` and `dsum`, and writes the rest. Each has the shape and type of the tensor
/// it belongs to. All repeat bit for bit on one device.
struct NormGradients {
  View dy;
  View dx;
  std::optional<View> dweight{};
  std::optional<View> dbias{};
  std::optional<View> dsum{};
  /// It equals `dx` but for rounding, so it is worth asking for only if its type differs.
  std::optional<View> dresidual{};
  std::optional<View> dscale{};
  std::optional<View> dshift{};
};

/// y = (norm(x + residual) * weight + bias) * (1 + scale) + shift.
class RAPT_API NormPlan : public RowPlan {
 public:
  /// Reads only the shapes and types of `inputs`; their data may be null.
  NormPlan(const NormInputs& inputs, const NormOptions& options);

  [[nodiscard]] std::size_t saved_bytes() const;

  void forward(const NormInputs& inputs, const NormOutputs& outputs,
               const Context& context = {}) const;
  /// Of the tensors with the shape of x in `inputs` and `outputs` it reads one: y with
  /// `from_output`, else the sum if there is a residual, else x. It ignores `inputs.shift`.
  void backward(const NormInputs& inputs, const NormOutputs& outputs,
                const NormGradients& gradients, const Context& context = {}) const;
};

}  // namespace rapt
