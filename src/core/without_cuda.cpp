// What stands in for the GPU back end in a build without it.
#include "core/backend.hpp"
#include "core/check.hpp"
#include "core/cross_entropy_backend.hpp"
#include "core/mask_problem.hpp"
#include "core/rotary_backend.hpp"
#include "core/row_backend.hpp"
#include "core/serving_backend.hpp"
#include "core/tangent_backend.hpp"
#include "core/weights_backend.hpp"

#if !RAPT_WITH_CUDA

namespace rapt::cuda {
namespace {

[[noreturn]] void refuse(int device) {
  fail(Error::Kind::unsupported, "device is cuda:", device,
       ", but this copy of Rapt was built without CUDA; build it with RAPT_CUDA=ON");
}

}  // namespace

std::unique_ptr<Backend> plan_attention(const Problem& problem) { refuse(problem.device.index); }

void warm_serving(const Problem& largest) { refuse(largest.device.index); }

std::size_t weights_workspace_bytes(const WeightsCall& /*call*/) { return 0; }

void attention_weights(const WeightsCall& call, const Context& /*context*/) {
  refuse(call.problem.device.index);
}

std::unique_ptr<RowBackend> plan_rows(const RowProblem& problem) { refuse(problem.device.index); }

std::unique_ptr<TangentBackend> plan_tangent(const TangentProblem& problem) {
  refuse(problem.device.index);
}

std::size_t rotary_workspace_bytes(const RotaryProblem& /*problem*/) { return 0; }

void rotary(const RotaryCall& call, const Context& /*context*/) {
  refuse(call.problem.device.index);
}

std::size_t cross_entropy_workspace_bytes(i64 /*rows*/) { return 0; }

void cross_entropy(const LossCall& call, const Context& /*context*/) { refuse(call.device.index); }

void append_kv(const Append& /*append*/, int device, const Context& /*context*/) { refuse(device); }

void pack_mask(const Strided& /*mask*/, const MaskBits& /*bits*/, int device,
               const Context& /*context*/) {
  refuse(device);
}

std::size_t block_mask_workspace_bytes(const MaskProblem& /*problem*/) { return 0; }

void build_block_mask(const MaskProblem& problem, const Context& /*context*/) {
  refuse(problem.function.device.index);
}

std::size_t merge_workspace_bytes(std::size_t /*partials*/) { return 0; }

void merge(const Merge& /*merge*/, std::span<const MergeTensors> /*partials*/, int device,
           const Context& /*context*/) {
  refuse(device);
}

void check_errors() {}

std::int32_t* status_word(int device) { refuse(device); }

std::string describe_runtime() {
  return "GPU: none; this copy of Rapt was built without CUDA: build it with RAPT_CUDA=ON\n";
}

KernelCounts kernel_counts() { return {}; }

}  // namespace rapt::cuda

#endif
