#include "tally.hpp"

#include <nanobind/stl/string.h>

#include <cstdint>
#include <exception>
#include <string>
#include <vector>

namespace rapt::python {
namespace {

struct Count {
  std::string operation;
  std::string family;
  std::int64_t calls = 0;
};

// The GIL guards it. It is never destroyed, since a daemon thread may outlive the statics.
std::vector<Count>& counts() {
  static auto& all = *new std::vector<Count>;
  return all;
}

std::int64_t& calls_of(std::string_view operation, std::string_view family) {
  for (Count& count : counts()) {
    if (count.operation == operation && count.family == family) return count.calls;
  }
  return counts().emplace_back(Count{std::string(operation), std::string(family)}).calls;
}

// Never released: they would otherwise be destroyed after the interpreter.
struct Profiler {
  nb::handle module;
  nb::handle is_enabled_name;
  nb::handle range_type;  ///< As for an operator, kernels launched inside one are charged to it.
};
Profiler profiler;

}  // namespace

Tally::Tally(std::string_view operation, std::string_view family)
    : operation_(operation), family_(family), exceptions_(std::uncaught_exceptions()) {
  if (!nb::getattr(profiler.module, profiler.is_enabled_name).is(Py_True)) return;
  range_ = profiler.range_type("rapt." + std::string(operation) + " (" + std::string(family) + ")");
  range_.attr("__enter__")();
}

Tally::~Tally() {
  if (std::uncaught_exceptions() == exceptions_) ++calls_of(operation_, family_);
  if (!range_.is_valid()) return;
  const nb::object result =
      nb::steal(PyObject_CallMethod(range_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None));
  if (!result.is_valid()) PyErr_WriteUnraisable(range_.ptr());
}

void bind_tally(nb::module_& module) {
  profiler = {
      .module = nb::module_::import_("torch.autograd.profiler").release(),
      .is_enabled_name = PyUnicode_InternFromString("_is_profiler_enabled"),
      .range_type =
          nb::getattr(nb::module_::import_("torch._C._profiler"), "_RecordFunctionFast").release()};
  module.def("call_counts", [] {
    nb::dict calls;
    // A copy, since making Python objects can let another thread add a row.
    for (const Count& count : std::vector(counts())) {
      calls[nb::make_tuple(count.operation, count.family)] = count.calls;
    }
    return calls;
  });
}

}  // namespace rapt::python
