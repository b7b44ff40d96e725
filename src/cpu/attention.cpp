#include <string>

#include "core/backend.hpp"
#include "cpu/batch.hpp"

namespace rapt::cpu {
namespace {

/// Scratch memory depends on the threads and the lengths of a call, so it comes from the heap.
class Attention final : public Backend {
 public:
  explicit Attention(const Problem& problem) : problem_(problem), isa_(active_isa()) {}

  [[nodiscard]] std::size_t saved_bytes() const override { return Call::saved_bytes(problem_); }
  [[nodiscard]] std::size_t forward_workspace_bytes(const Operands* /*operands*/) const override {
    return 0;
  }
  [[nodiscard]] std::size_t backward_workspace_bytes(
      const Operands* /*operands*/, const GradientOperands* /*gradients*/) const override {
    return 0;
  }

  [[nodiscard]] std::string explain() const override {
    const bool pairs = gemm_kind_for(isa_, problem_.type) != GemmKind::floats;
    const std::string side = std::to_string(kTile);
    return "cpu: " + std::string(name_of(isa_)) +
           " kernels, the widest that this processor runs and RAPT_CPU_ISA allows; tiles of " +
           side + " queries by " + side + " keys; GEMMs in " + (pairs ? "bfloat16" : "float32") +
           ", accumulated in float32";
  }

  void forward(const Operands& operands, const Context& context) const override {
    cpu::forward(Batch(problem_, operands, context));
  }

  void backward(const Operands& operands, const GradientOperands& gradients,
                const Context& context) const override {
    cpu::backward(Batch(problem_, operands, context), gradients);
  }

 private:
  Problem problem_;
  Isa isa_;
};

}  // namespace

std::unique_ptr<Backend> plan_attention(const Problem& problem) {
  return std::make_unique<Attention>(problem);
}

}  // namespace rapt::cpu
