// The questions that every eager call asks before it can skip PyTorch's dispatcher. Asked from
// Python, they would take as long as the kernel launch.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <span>

namespace rapt::python {

/// Whether autograd must record a call on these tensors, some of which may be None. Unset if the
/// dispatcher must see it, or if one is something else than an ordinary tensor.
std::optional<bool> direct_route(std::span<const nanobind::handle> tensors);

bool is_autocasting();
bool is_deterministic();

}  // namespace rapt::python
