// The extension module, with its errors and what rapt/system.py is built on.
#include "module.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <exception>

#include <rapt/status.hpp>
#include <rapt/system.hpp>

#include "tally.hpp"

namespace rapt::python {
namespace {

std::uint64_t bad_lengths_raised = 0;  // The GIL guards it.

PyObject* exception_type(Error::Kind kind, PyObject* bad_lengths) {
  if (kind == Error::Kind::value) return PyExc_ValueError;
  if (kind == Error::Kind::type) return PyExc_TypeError;
  if (kind == Error::Kind::unsupported) return PyExc_NotImplementedError;
  return kind == Error::Kind::lengths ? bad_lengths : PyExc_RuntimeError;
}

void translate(const std::exception_ptr& exception, void* bad_lengths) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::lengths) ++bad_lengths_raised;
    PyErr_SetString(exception_type(error.kind(), static_cast<PyObject*>(bad_lengths)),
                    error.what());
  }
}

void bind_errors(nb::module_& module) {
  PyObject* const bad_lengths = PyErr_NewExceptionWithDoc(
      "rapt.BadLengthsError",
      "Lengths, offsets, pages, positions or targets hold bad values. On a GPU they were those of "
      "an earlier call.",
      PyExc_ValueError, nullptr);
  module.attr("BadLengthsError") = nb::handle(bad_lengths);
  nb::register_exception_translator(translate, bad_lengths);
  module.def("bad_lengths_raised", [] { return bad_lengths_raised; });
  module.def("check_errors", &check_errors, nb::call_guard<nb::gil_scoped_release>(),
             "Waits for the GPUs, then raises if a kernel has met bad lengths or pages.");
}

void bind_system(nb::module_& module) {
  bind_tally(module);
  module.def("describe_system", [] {
    const std::string text = describe_system();
    return nb::bytes(text.data(), text.size());
  });
  module.def("gpu_names", &gpu_names);
  module.def("kernel_counts", [] {
    const KernelCounts counts = kernel_counts();
    return nb::make_tuple(counts.compiled, counts.loaded);
  });
  module.def("compile_seconds", [] { return kernel_counts().compile_seconds; });
  module.def("start_warming",
             [](const std::string& gpu) { warm_targets().push_back(named_gpu(gpu)); });
  module.def("stop_warming", [](const std::string& gpu) {
    const auto found = std::ranges::find(warm_targets(), named_gpu(gpu));
    if (found != warm_targets().end()) warm_targets().erase(found);
  });
}

}  // namespace
}  // namespace rapt::python

NB_MODULE(_core, module) {
  using namespace rapt::python;
  module.attr("__version__") = RAPT_VERSION;
  for (const auto bind :
       {bind_errors, bind_exchange, bind_route, bind_attention, bind_block_mask, bind_shapes,
        bind_cache, bind_merge, bind_rows, bind_rotary, bind_cross_entropy, bind_system}) {
    bind(module);
  }
}
