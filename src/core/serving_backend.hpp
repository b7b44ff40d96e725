// What `warm_serving` asks of the GPU back end.
#pragma once

#include "core/problem.hpp"

namespace rapt::cuda {

/// `largest` has one batch axis, and no mask or bias.
void warm_serving(const Problem& largest);

}  // namespace rapt::cuda
