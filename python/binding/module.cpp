#include "module.hpp"

#include <exception>

#include <rapt/status.hpp>

#include "exchange.hpp"

namespace rapt::python {
namespace {

PyObject* exception_type(Error::Kind kind, PyObject* bad_lengths) {
  switch (kind) {
    case Error::Kind::value:
      return PyExc_ValueError;
    case Error::Kind::type:
      return PyExc_TypeError;
    case Error::Kind::unsupported:
      return PyExc_NotImplementedError;
    case Error::Kind::lengths:
      return bad_lengths;
    case Error::Kind::runtime:
      break;
  }
  return PyExc_RuntimeError;
}

void translate(const std::exception_ptr& exception, void* bad_lengths) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    PyErr_SetString(exception_type(error.kind(), static_cast<PyObject*>(bad_lengths)),
                    error.what());
  }
}

}  // namespace
}  // namespace rapt::python

NB_MODULE(_core, module) {
  PyObject* const bad_lengths = PyErr_NewExceptionWithDoc(
      "rapt.BadLengthsError",
      "Lengths, offsets or pages hold bad values. On a GPU they were those of an earlier call.",
      PyExc_ValueError, nullptr);
  module.attr("BadLengthsError") = nanobind::handle(bad_lengths);
  nanobind::register_exception_translator(rapt::python::translate, bad_lengths);
  module.def("check_errors", &rapt::check_errors,
             nanobind::call_guard<nanobind::gil_scoped_release>(),
             "Waits for the GPUs, then raises if a kernel has met bad lengths or pages.");
  module.attr("__version__") = RAPT_VERSION;
  rapt::python::bind_exchange(module);
  rapt::python::bind_route(module);
  rapt::python::bind_attention(module);
  rapt::python::bind_shapes(module);
  rapt::python::bind_cache(module);
  rapt::python::bind_merge(module);
  rapt::python::bind_rows(module);
  rapt::python::bind_system(module);
}
