// The parts of the extension module.
#pragma once

#include <nanobind/nanobind.h>

namespace rapt::python {

void bind_route(nanobind::module_& module);
void bind_attention(nanobind::module_& module);
void bind_shapes(nanobind::module_& module);
void bind_cache(nanobind::module_& module);
void bind_merge(nanobind::module_& module);
void bind_rows(nanobind::module_& module);
void bind_system(nanobind::module_& module);

}  // namespace rapt::python
