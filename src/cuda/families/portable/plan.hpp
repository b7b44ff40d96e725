// The portable kernel for the gradient of a bias, which the wide family uses too.
#pragma once

#include "core/problem.hpp"
#include "cuda/families/portable/config.hpp"

namespace rapt::cuda::portable {

BiasGradientConfig bias_gradient_config(const Problem& problem, int terms);

}  // namespace rapt::cuda::portable
