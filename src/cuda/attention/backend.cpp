// Attention on a GPU, as the core sees it.

#include "core/backend.hpp"

#include <vector>

#include "cuda/attention/inputs.hpp"
#include "cuda/attention/passes.hpp"

namespace rapt::cuda {
namespace {

/// Stands in for the caller's tensors when only the plan is known.
Operands contiguous_operands(const Problem& problem) {
  const Shapes shapes(problem);
  Operands operands{};
  operands.q = contiguous(nullptr, shapes.q, problem.type);
  operands.k = contiguous(nullptr, shapes.k, problem.type);
  operands.v = contiguous(nullptr, shapes.v, problem.type);
  operands.out = contiguous(nullptr, shapes.out, problem.type);
  for (int which = 0; which < 2; ++which) {
    if (const auto& bias = problem.bias.at(which)) {
      operands.bias.at(which) = contiguous(nullptr, bias->shape, bias->type);
    }
  }
  return operands;
}

class Attention final : public Backend {
 public:
  explicit Attention(const Problem& problem)
      : problem_(problem), choice_(choose_attention(problem, limits_of(problem.device.index))) {
    const std::vector<KernelSpec> specs = choice_.kernels();
    std::vector<const Kernel*> kernels(specs.size());
    load_kernels(problem.device.index, specs, kernels);
  }

  [[nodiscard]] std::size_t saved_bytes() const override {
    return problem_.training ? Saved(problem_).bytes() : 0;
  }

  [[nodiscard]] std::size_t forward_workspace_bytes(const Operands* operands) const override {
    if (operands == nullptr) {
      const Operands typical = contiguous_operands(problem_);
      return forward_workspace_bytes(&typical);
    }
    Call rehearsal;
    run_forward(rehearsal, problem_, choice_, *operands);
    return rehearsal.workspace_bytes();
  }

  [[nodiscard]] std::size_t backward_workspace_bytes(
      const Operands* operands, const GradientOperands* gradients) const override {
    if (!choice_.backward) return 0;
    if (operands == nullptr) {
      const Operands typical = contiguous_operands(problem_);
      const GradientOperands alike{typical.out, {},           typical.q, typical.k,
                                   typical.v,   typical.bias, {}};
      return backward_workspace_bytes(&typical, &alike);
    }
    Call rehearsal;
    run_backward(rehearsal, problem_, *choice_.backward, *operands, *gradients);
    return rehearsal.workspace_bytes();
  }

  [[nodiscard]] std::string explain() const override {
    return describe(choice_, problem_, limits_of(problem_.device.index));
  }

  void forward(const Operands& operands, const Context& context) const override {
    Call call(problem_.device.index, context);
    run_forward(call, problem_, choice_, operands);
  }

  void backward(const Operands& operands, const GradientOperands& gradients,
                const Context& context) const override {
    Call call(problem_.device.index, context);
    run_backward(call, problem_, choice_.backward.value(), operands, gradients);
  }

 private:
  Problem problem_;
  AttentionChoice choice_;
};

}  // namespace

std::unique_ptr<Backend> plan_attention(const Problem& problem) {
  return std::make_unique<Attention>(problem);
}

void pack_mask(const Strided& mask, const MaskBits& bits, int device, const Context& context) {
  launch_pack_mask(Call(device, context), mask, bits);
}

}  // namespace rapt::cuda
