// The questions that every eager call asks before it can skip PyTorch's dispatcher. Asked from
// Python, they would take as long as the kernel launch.
#pragma once

#include <optional>
#include <span>

#include "exchange.hpp"

namespace rapt::python {

/// Whether autograd must record a call on these tensors, some of which may be None. Unset if the
/// dispatcher must see it, or if one is something else than an ordinary tensor.
std::optional<bool> direct_route(std::span<const TensorArgument> tensors);

}  // namespace rapt::python
