// The questions that every eager call asks before it can skip PyTorch's dispatcher. Asked from
// Python, they would take as long as the kernel launch.
#include <nanobind/stl/optional.h>

#include <algorithm>
#include <array>
#include <vector>

#include "module.hpp"

namespace rapt::python {
namespace {

// Never released: they would otherwise be destroyed after the interpreter.
struct TorchState {
  std::array<nb::handle, 3> observers;  ///< Functions that say whether something records calls.
  nb::handle forward_ad;
  nb::handle level_name;
  nb::handle is_grad_enabled;
  nb::handle requires_grad_name;
};
TorchState torch;

bool truth_of(nb::handle object) { return PyObject_IsTrue(object.ptr()) == 1; }

std::optional<bool> route_of_tuple(const nb::tuple& tensors) {
  std::vector<TensorArgument> items(tensors.size());
  for (std::size_t index = 0; index < items.size(); ++index) items[index] = item_of(tensors, index);
  return direct_route(items);
}

bool are_plain(const nb::tuple& tensors) {
  for (const nb::handle tensor : tensors) {
    if (!tensor.is_none() && TensorArgument(tensor).plain() == nullptr) return false;
  }
  return true;
}

/// Whether the query's head axis lies inside its sequence axis in memory. Unset unless all three
/// are plain (B, H, S, D) tensors that have elements and need no broadcasting.
std::optional<bool> regular_order(nb::handle query, nb::handle key, nb::handle value,
                                  bool grouped) {
  const std::array<TensorArgument, 3> tensors{query, key, value};
  for (const TensorArgument& tensor : tensors) {
    const DLTensor* const x = tensor.plain();
    if (x == nullptr || !dtype_of(*x) || x->ndim != 4 || is_empty(*x)) return std::nullopt;
  }
  const DLTensor& q = *tensors[0].exported();
  const std::int64_t* const k = tensors[1].exported()->shape;
  const std::int64_t* const v = tensors[2].exported()->shape;
  if (q.shape[0] != k[0] || k[0] != v[0] || k[1] != v[1]) return std::nullopt;
  if (!grouped && q.shape[1] != k[1]) return std::nullopt;
  return q.strides[1] < q.strides[2];
}

}  // namespace

std::optional<bool> direct_route(std::span<const TensorArgument> tensors) {
  if (std::ranges::any_of(torch.observers,
                          [](nb::handle observer) { return truth_of(observer()); }) ||
      nb::cast<int>(nb::getattr(torch.forward_ad, torch.level_name)) >= 0) {
    return std::nullopt;
  }
  const bool recording = truth_of(torch.is_grad_enabled());
  bool recorded = false;
  for (const TensorArgument& tensor : tensors) {
    if (tensor.is_none()) continue;
    if (tensor.plain() == nullptr) return std::nullopt;
    recorded = recorded || (recording && truth_of(nb::getattr(tensor, torch.requires_grad_name)));
  }
  return recorded;
}

void bind_route(nb::module_& module) {
  const nb::module_ source = nb::module_::import_("torch._C");
  const auto keep = [&](const char* name) { return nb::getattr(source, name).release(); };
  torch = {.observers = {keep("_len_torch_dispatch_stack"),
                         keep("_are_functorch_transforms_active"), keep("_is_tracing")},
           .forward_ad = nb::module_::import_("torch.autograd.forward_ad").release(),
           .level_name = PyUnicode_InternFromString("_current_level"),
           .is_grad_enabled = keep("is_grad_enabled"),
           .requires_grad_name = PyUnicode_InternFromString("requires_grad")};

  const auto or_none = nb::arg().none();
  module.def("direct_route", &route_of_tuple);
  module.def("are_plain", &are_plain);
  module.def("regular_order", &regular_order, or_none, or_none, or_none, nb::arg());
}

}  // namespace rapt::python
