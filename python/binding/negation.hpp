// Whether a tensor is negated lazily, as `torch._neg_view` and the imaginary part of a conjugate
// are. Its memory then holds minus its values, and DLPack does not say so.
#pragma once

#include <nanobind/nanobind.h>

namespace rapt::python {

/// Finds out how to ask this build of PyTorch.
void bind_negation();

/// `tensor` must be a tensor.
bool is_negated(nanobind::handle tensor);

}  // namespace rapt::python
