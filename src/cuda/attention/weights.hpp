// The plan of `attention_weights` on a GPU, which is the same for all of them.
#pragma once

#include "core/problem.hpp"
#include "cuda/families/portable/weights_config.hpp"

namespace rapt::cuda {

portable::WeightsConfig weights_config(const Problem& problem);

}  // namespace rapt::cuda
