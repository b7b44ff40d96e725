// Validates `warm_serving`.
#include <rapt/serving.hpp>

#include "core/check.hpp"
#include "core/serving_backend.hpp"
#include "core/signature.hpp"

namespace rapt {

void warm_serving(const AttentionInputs& inputs, const AttentionOptions& options) {
  const Signature signature(inputs, options);
  const Problem& problem = signature.problem;
  if (problem.mask || problem.bias[0]) {
    bad_value(problem.mask ? "mask" : "bias", " is given, but warm_serving takes none, since its ",
              "shape changes from step to step");
  }
  if (problem.training) bad_value("training is set, but warm_serving is for inference");
  if (inputs.q.shape.rank() > 4) {
    bad_value("q has shape ", inputs.q.shape, ", but warm_serving takes one batch axis");
  }
  if (problem.device.kind != Device::Kind::cpu) cuda::warm_serving(problem);
}

}  // namespace rapt
