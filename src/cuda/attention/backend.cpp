// Attention on a GPU, as the core sees it.

#include "core/backend.hpp"

#include <algorithm>
#include <string>
#include <string_view>

#include "cuda/attention/plan.hpp"
#include "cuda/runtime/environment.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt::cuda {
namespace {

/// What the environment takes away from every device, so that one GPU can stand in for another.
DeviceLimits read_restrictions() {
  const std::string_view backend = setting("RAPT_CUDA_BACKEND");
  if (!backend.empty() && backend != "portable") {
    throw Error(Error::Kind::value, "RAPT_CUDA_BACKEND is '" + std::string(backend) +
                                        "', but must be 'portable' or unset");
  }
  const int kilobytes = integer_setting("RAPT_CUDA_SHARED_KB", "kilobytes, such as 99", 0xffff);
  return {.shared_bytes = kilobytes * 1024, .portable_only = !backend.empty()};
}

/// Whether these tensors are sure to need the same workspace as contiguous ones.
bool as_good_as_contiguous(const Operands& operands, const Shapes& shapes) {
  return !operands.bias[0].present && has_usable_layout(operands.q, shapes.q) &&
         has_usable_layout(operands.k, shapes.k) && has_usable_layout(operands.v, shapes.v) &&
         has_usable_layout(operands.out, shapes.out);
}

bool as_good_as_contiguous(const GradientOperands& gradients, const Shapes& shapes) {
  return has_usable_layout(gradients.dq, shapes.q) && has_usable_layout(gradients.dk, shapes.k) &&
         has_usable_layout(gradients.dv, shapes.v) && has_usable_layout(gradients.dout, shapes.out);
}

std::string family_of(const auto& offers) {
  std::string names;
  for (const auto& offer : offers) names.append(names.empty() ? "" : "+").append(offer.family);
  return names;
}

class Attention final : public Backend {
 public:
  explicit Attention(const Problem& problem)
      : problem_(problem),
        shapes_(problem),
        schemes_(plan_schemes(problem, planning_limits(problem.device.index))) {
    const DryRuns runs(problem, schemes_);
    forward_bytes_ = runs.forward_bytes;
    backward_bytes_ = runs.backward_bytes;
    if (problem.sequences() > 0) load_kernels(problem.device.index, runs.kernels());
  }

  [[nodiscard]] std::size_t saved_bytes() const override {
    return problem_.training ? cuda::saved_bytes(problem_) : 0;
  }

  [[nodiscard]] std::size_t forward_workspace_bytes(const Operands* operands) const override {
    const bool typical = operands == nullptr || (operands->out.type == problem_.out_type() &&
                                                 as_good_as_contiguous(*operands, shapes_));
    return typical ? forward_bytes_ : dry_run(run_forward, *operands);
  }

  [[nodiscard]] std::size_t backward_workspace_bytes(
      const Operands* operands, const GradientOperands* gradients) const override {
    if (!problem_.training) return 0;
    const bool typical = operands == nullptr || (as_good_as_contiguous(*operands, shapes_) &&
                                                 as_good_as_contiguous(*gradients, shapes_));
    return typical ? backward_bytes_ : dry_run(run_backward, *operands, *gradients);
  }

  [[nodiscard]] std::string explain() const override { return describe(problem_, schemes_); }

  [[nodiscard]] std::string_view forward_family(bool with_lse) const override {
    return with_lse && !family_with_lse_.empty() ? family_with_lse_ : forward_family_;
  }

  [[nodiscard]] std::string_view backward_family() const override { return backward_family_; }

  void forward(const Operands& operands, const Context& context) const override {
    Call call(problem_.device.index, context);
    run_forward(call, problem_, schemes_, operands);
  }

  void backward(const Operands& operands, const GradientOperands& gradients,
                const Context& context) const override {
    Call call(problem_.device.index, context);
    run_backward(call, problem_, schemes_, operands, gradients);
  }

 private:
  [[nodiscard]] std::size_t dry_run(const auto& run, const auto&... operands) const {
    Call call;
    run(call, problem_, schemes_, operands...);
    return call.workspace_bytes();
  }

  Problem problem_;
  Shapes shapes_;
  Schemes schemes_;
  std::string forward_family_ = family_of(schemes_.front().forward);
  std::string family_with_lse_ = family_of(schemes_.front().forward_with_lse);
  std::string backward_family_ = family_of(schemes_.front().backward);
  std::size_t forward_bytes_ = 0;  ///< The workspace for contiguous tensors.
  std::size_t backward_bytes_ = 0;
};

}  // namespace

DeviceLimits planning_limits(int device) {
  static const DeviceLimits restrictions = read_restrictions();
  DeviceLimits limits = limits_of(device);
  limits.shared_bytes = std::min(limits.shared_bytes, restrictions.shared_bytes);
  limits.portable_only = restrictions.portable_only;
  return limits;
}

std::unique_ptr<Backend> plan_attention(const Problem& problem) {
  return std::make_unique<Attention>(problem);
}

void pack_mask(const Strided& mask, const MaskBits& bits, int device, const Context& context) {
  if (named_gpu_at(device) != nullptr) return load_kernels(device, {{spec_of(PackMaskConfig{})}});
  Call call(device, context);
  launch_pack_mask(call, mask, bits);
}

}  // namespace rapt::cuda
