// The questions that every eager call asks before it can skip PyTorch's dispatcher. Asked from
// Python, they would take as long as the kernel launch.
#include <nanobind/stl/optional.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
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
  std::array<nb::handle, 2> interferers;  ///< Whether autocast or a TorchFunctionMode is on.
  std::array<nb::handle, 8> switches;     ///< With the next, all that PyTorch picks a back end by.
  nb::handle priority_order;
};
TorchState torch;

bool truth_of(nb::handle object) { return PyObject_IsTrue(object.ptr()) == 1; }

bool any_holds(std::span<const nb::handle> functions) {
  return std::ranges::any_of(functions, [](nb::handle function) { return truth_of(function()); });
}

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

/// All that decides how `rapt.enable` routes a call of PyTorch's attention, as bytes. `arguments`
/// are its six positional ones. None unless the call is direct, and nothing casts or intercepts it.
nb::object kind_of_call(const nb::tuple& arguments, nb::handle enable_gqa) {
  const auto tensors = unpack<4, TensorArgument>(arguments);
  const nb::handle is_causal = item_of(arguments, 5);
  double dropout_p = 0;
  const nb::handle rate = item_of(arguments, 4);
  if (!PyBool_Check(is_causal.ptr()) || !PyBool_Check(enable_gqa.ptr()) ||
      !(PyFloat_CheckExact(rate.ptr()) || PyLong_CheckExact(rate.ptr())) ||
      !nb::try_cast(rate, dropout_p) || any_holds(torch.interferers) || !direct_route(tensors)) {
    return nb::none();
  }

  std::vector<std::int64_t> words;
  words.reserve(96);
  std::int64_t flags = 0;
  const auto add_flag = [&](bool flag) { flags = 2 * flags + (flag ? 1 : 0); };
  for (const TensorArgument& tensor : tensors) {
    add_flag(tensor.is_none());
    add_flag(!tensor.is_none() && truth_of(nb::getattr(tensor, torch.requires_grad_name)));
    if (tensor.is_none()) continue;
    const DLTensor& x = *tensor.exported();
    words.insert(words.end(),
                 {x.ndim, x.dtype.code, x.dtype.bits, x.device.device_type, x.device.device_id});
    words.insert(words.end(), x.shape, x.shape + x.ndim);
    words.insert(words.end(), x.strides, x.strides + x.ndim);
  }
  for (const nb::handle flag : {is_causal, enable_gqa}) add_flag(flag.is(Py_True));
  for (const nb::handle function : torch.switches) add_flag(truth_of(function()));
  words.insert(words.end(), {flags, std::bit_cast<std::int64_t>(dropout_p)});
  for (const nb::handle backend : torch.priority_order()) words.push_back(nb::cast<int>(backend));
  return nb::bytes(words.data(), words.size() * sizeof(std::int64_t));
}

}  // namespace

std::optional<bool> direct_route(std::span<const TensorArgument> tensors) {
  if (any_holds(torch.observers) ||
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
  torch = {
      .observers = {keep("_len_torch_dispatch_stack"), keep("_are_functorch_transforms_active"),
                    keep("_is_tracing")},
      .forward_ad = nb::module_::import_("torch.autograd.forward_ad").release(),
      .level_name = PyUnicode_InternFromString("_current_level"),
      .is_grad_enabled = keep("is_grad_enabled"),
      .requires_grad_name = PyUnicode_InternFromString("requires_grad"),
      .interferers = {keep("_is_any_autocast_enabled"), keep("_is_torch_function_mode_enabled")},
      .switches = {keep("is_grad_enabled"), keep("_get_deterministic_algorithms"),
                   keep("_get_deterministic_algorithms_warn_only"), keep("_get_flash_sdp_enabled"),
                   keep("_get_mem_efficient_sdp_enabled"), keep("_get_cudnn_sdp_enabled"),
                   keep("_get_math_sdp_enabled"), keep("_get_overrideable_sdp_enabled")},
      .priority_order = keep("_get_sdp_priority_order")};

  const auto or_none = nb::arg().none();
  module.def("direct_route", &route_of_tuple);
  module.def("kind_of_call", &kind_of_call, nb::arg(), or_none);
  module.def("are_plain", &are_plain);
  module.def("regular_order", &regular_order, or_none, or_none, or_none, nb::arg());
}

}  // namespace rapt::python
