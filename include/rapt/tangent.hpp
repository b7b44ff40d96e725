#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <rapt/attention.hpp>

namespace rapt {

/// The tangents that forward mode reads, and those that it writes (`out`, `lse`). Each has the
/// shape and type of the tensor it belongs to. One that is unset counts as 0, and costs nothing.
struct AttentionTangents {
  std::optional<View> q{};
  std::optional<View> k{};
  std::optional<View> v{};
  std::optional<View> bias{};
  std::optional<View> second_bias{};
  std::optional<View> sinks{};
  std::optional<View> alibi_slopes{};
  std::array<std::optional<View>, kMaxScoreTensors> score_tensors{};  ///< Contiguous.

  View out{};
  std::optional<View> lse{};  ///< float32, of `lse_shape()`.
};

/// Attention together with its forward-mode derivative, a Jacobian-vector product.
///
/// It is made and used like an `AttentionPlan`, and writes the same outputs. With
/// `options.training`, the `AttentionPlan` of the same inputs and options can run backward on them.
/// Paged and fp8 inputs have no tangents.
class RAPT_API AttentionTangentPlan {
 public:
  /// Reads only the shapes and types of `inputs`, and which of them have a tangent.
  AttentionTangentPlan(const AttentionInputs& inputs, const AttentionTangents& tangents,
                       const AttentionOptions& options);

  [[nodiscard]] Extents out_shape() const;
  [[nodiscard]] DType out_dtype() const;
  [[nodiscard]] Extents lse_shape() const;
  [[nodiscard]] std::size_t saved_bytes() const;
  [[nodiscard]] std::size_t workspace_bytes(const AttentionInputs& inputs,
                                            const AttentionOutputs& outputs,
                                            const AttentionTangents& tangents) const;

  /// Which kernels run, and why.
  [[nodiscard]] std::string explain() const;
  /// "hopper", "portable" or "cpu".
  [[nodiscard]] std::string_view family() const;

  /// Whether the plan was made with these arguments, as far as it reads them.
  [[nodiscard]] bool matches(const AttentionInputs& inputs, const AttentionTangents& tangents,
                             const AttentionOptions& options) const;

  void forward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
               const AttentionTangents& tangents, const Context& context = {}) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace rapt
