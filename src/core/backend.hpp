// What the core asks of a back end.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include <rapt/system.hpp>

#include "core/problem.hpp"
#include "rules/append.hpp"
#include "rules/merge.hpp"

namespace rapt {

struct MaskProblem;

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
  [[nodiscard]] virtual std::string_view forward_family(bool with_lse) const = 0;
  [[nodiscard]] virtual std::string_view backward_family() const = 0;

  virtual void forward(const Operands& operands, const Context& context) const = 0;
  virtual void backward(const Operands& operands, const GradientOperands& gradients,
                        const Context& context) const = 0;
};

namespace cpu {
std::unique_ptr<Backend> plan_attention(const Problem& problem);
void pack_mask(const Strided& mask, const MaskBits& bits, const Context& context);
void build_block_mask(MaskProblem problem, const Context& context);
void merge(const Merge& merge, std::span<const MergeTensors> partials, const Context& context);
/// There is at least one sequence.
void append_kv(const Append& append, const Context& context);
}  // namespace cpu

namespace cuda {
std::unique_ptr<Backend> plan_attention(const Problem& problem);
void pack_mask(const Strided& mask, const MaskBits& bits, int device, const Context& context);
std::size_t block_mask_workspace_bytes(const MaskProblem& problem);
void build_block_mask(const MaskProblem& problem, const Context& context);
std::size_t merge_workspace_bytes(std::size_t partials);
void merge(const Merge& merge, std::span<const MergeTensors> partials, int device,
           const Context& context);
void append_kv(const Append& append, int device, const Context& context);

// The GPU's half of <rapt/status.hpp> and <rapt/system.hpp>.
std::int32_t* status_word(int device);
void check_errors();
/// Whole lines on the driver, each GPU, NVRTC and the kernel cache. It creates no context.
std::string describe_runtime();
KernelCounts kernel_counts();
}  // namespace cuda

}  // namespace rapt
