// What the core asks of a back end for softmax and the norms.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include <rapt/tensor.hpp>

#include "rules/rows.hpp"

namespace rapt {

enum class RowOperation : u8 { softmax, layer_norm, rms_norm };

/// Shapes, types and options: all that a plan may depend on.
struct RowProblem {
  Device device;
  RowOperation operation = RowOperation::softmax;
  Scalar type = Scalar::float32;
  RowRule rule;
  bool training = false;

  bool has_mask = false;
  /// Lists the row numbers so that rows which share a row of the mask are neighbours.
  RowMap mask_order;

  std::optional<Scalar> weight;
  std::optional<Scalar> bias;
  bool weight_gradient = false;
  bool bias_gradient = false;
  bool from_output = false;  ///< A norm's backward pass reads y in place of x.

  std::optional<Scalar> output;  ///< The type of y, if it is not `type`.
  std::optional<Scalar> residual;
  std::optional<Scalar> scale;
  std::optional<Scalar> shift;
  bool sum_gradient = false;  ///< Backward reads the gradient of x + residual.
  bool residual_gradient = false;
  bool scale_gradient = false;
  bool shift_gradient = false;

  [[nodiscard]] Scalar output_type() const { return output.value_or(type); }
  /// Of x + residual, or of x if there is no residual.
  [[nodiscard]] Scalar sum_type() const {
    return residual.value_or(type) == type ? type : Scalar::float32;
  }
  [[nodiscard]] bool is_modulated() const { return scale || shift; }
};

/// Present exactly where the problem asks for them.
struct ParameterGradients {
  RowTensor weight{};
  RowTensor bias{};
  RowTensor scale{};  ///< The rows of this and of `shift` are numbered by sample.
  RowTensor shift{};
};

/// A back end's plan for one problem. Its callers have checked the operands against the problem,
/// and the workspace against the sizes it reports. Either extent may be 0, but a plan of width 0
/// is never run.
class RowBackend {
 public:
  virtual ~RowBackend() = default;

  [[nodiscard]] virtual std::size_t forward_workspace_bytes() const = 0;
  [[nodiscard]] virtual std::size_t backward_workspace_bytes() const = 0;
  [[nodiscard]] virtual std::string explain() const = 0;

  virtual void forward(const RowOperands& operands, const Context& context) const = 0;
  virtual void backward(const RowOperands& operands, const ParameterGradients& gradients,
                        const Context& context) const = 0;
};

namespace cpu {
std::unique_ptr<RowBackend> plan_rows(const RowProblem& problem);
}  // namespace cpu

namespace cuda {
std::unique_ptr<RowBackend> plan_rows(const RowProblem& problem);
}  // namespace cuda

}  // namespace rapt
