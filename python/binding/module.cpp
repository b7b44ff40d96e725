#include "module.hpp"

#include <exception>

#include "exchange.hpp"

namespace rapt::python {
namespace {

PyObject* exception_type(Error::Kind kind) {
  switch (kind) {
    case Error::Kind::value:
      return PyExc_ValueError;
    case Error::Kind::type:
      return PyExc_TypeError;
    case Error::Kind::unsupported:
      return PyExc_NotImplementedError;
    case Error::Kind::runtime:
      break;
  }
  return PyExc_RuntimeError;
}

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    PyErr_SetString(exception_type(error.kind()), error.what());
  }
}

}  // namespace
}  // namespace rapt::python

NB_MODULE(_core, module) {
  nanobind::register_exception_translator(rapt::python::translate);
  module.attr("__version__") = RAPT_VERSION;
  rapt::python::bind_exchange(module);
  rapt::python::bind_route(module);
  rapt::python::bind_attention(module);
  rapt::python::bind_cache(module);
  rapt::python::bind_status(module);
  rapt::python::bind_rows(module);
  rapt::python::bind_system(module);
}
