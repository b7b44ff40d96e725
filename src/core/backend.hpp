// What the core asks of a back end.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "core/problem.hpp"
#include "rules/merge.hpp"

namespace rapt {

/// A back end's plan for one problem. Its callers have checked the operands against the problem,
/// and the buffers against the sizes it reports. Any extent of the problem may be 0.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::size_t saved_bytes() const = 0;
  /// Null operands stand for contiguous tensors.
  [[nodiscard]] virtual std::size_t forward_workspace_bytes(const Operands* operands) const = 0;
  [[nodiscard]] virtual std::size_t backward_workspace_bytes(
      const Operands* operands, const GradientOperands* gradients) const = 0;
  [[nodiscard]] virtual std::string explain() const = 0;

  virtual void forward(const Operands& operands, const Context& context) const = 0;
  virtual void backward(const Operands& operands, const GradientOperands& gradients,
                        const Context& context) const = 0;
};

namespace cpu {
std::unique_ptr<Backend> plan_attention(const Problem& problem);
void pack_mask(const Strided& mask, const MaskBits& bits, const Context& context);
void merge(const Merge& merge, std::span<const MergeTensors> partials, const Context& context);
}  // namespace cpu

namespace cuda {
std::unique_ptr<Backend> plan_attention(const Problem& problem);
void pack_mask(const Strided& mask, const MaskBits& bits, int device, const Context& context);
std::size_t merge_workspace_bytes(std::size_t partials);
void merge(const Merge& merge, std::span<const MergeTensors> partials, int device,
           const Context& context);
}  // namespace cuda

}  // namespace rapt
