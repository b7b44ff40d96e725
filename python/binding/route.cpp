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
  nb::handle has_function_mode;
  nb::handle is_any_autocast_enabled;
  nb::handle is_autocast_enabled;
  nb::handle autocast_dtype;
  nb::handle cpu_name;
  nb::handle cuda_name;
  std::array<nb::handle, 7> switches;  ///< With the next, all that PyTorch picks a back end by.
  nb::handle priority_order;
};
TorchState torch;

/// Takes over a result of Python's C API. Here nanobind's wrappers would cost as much as the calls.
nb::object owned(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

bool truth_of(nb::handle object) {
  return object.is(Py_True) || (!object.is(Py_False) && PyObject_IsTrue(object.ptr()) == 1);
}

bool holds(nb::handle function) { return truth_of(owned(PyObject_CallNoArgs(function.ptr()))); }

/// Whether nothing watches or transforms calls, and each tensor is None or an ordinary one.
bool is_direct(std::span<const TensorArgument> tensors) {
  const auto is_plain = [](const TensorArgument& x) { return x.is_none() || x.plain() != nullptr; };
  return std::ranges::none_of(torch.observers, holds) &&
         PyLong_AsLong(nb::getattr(torch.forward_ad, torch.level_name).ptr()) < 0 &&
         std::ranges::all_of(tensors, is_plain);
}

bool is_recorded(std::span<const TensorArgument> tensors) {
  return holds(torch.is_grad_enabled) && std::ranges::any_of(tensors, requires_grad);
}

/// The name of the tensor's kind of device if autocast is on for that, and otherwise null.
nb::handle autocast_device(const DLTensor& tensor) {
  if (!holds(torch.is_any_autocast_enabled)) return {};
  const nb::handle name = tensor.device.device_type == kDLCUDA ? torch.cuda_name : torch.cpu_name;
  return truth_of(torch.is_autocast_enabled(name)) ? name : nb::handle();
}

bool is_on_cpu_or_gpu(const DLTensor& tensor) {
  return tensor.device.device_type == kDLCPU || tensor.device.device_type == kDLCUDA;
}

/// Appends bits to a word.
struct Bits {
  void add(std::int64_t value, int count) { word = word << count | value; }
  void add(bool flag) { add(flag ? 1 : 0, 1); }
  std::int64_t word = 0;
};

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

/// Unset unless it is a Python float, or an int that fits one.
std::optional<double> number_of(nb::handle object) {
  double value = 0;
  const bool is_number = PyFloat_CheckExact(object.ptr()) || PyLong_CheckExact(object.ptr());
  return is_number && nb::try_cast(object, value) ? std::optional(value) : std::nullopt;
}

/// All that decides how `rapt.enable` routes a call of PyTorch's attention, as bytes. `arguments`
/// are its six positional ones. None unless the call is direct, and nothing intercepts it.
nb::object kind_of_call(const nb::tuple& arguments, nb::handle enable_gqa) {
  const auto tensors = unpack<4, TensorArgument>(arguments);
  const nb::handle is_causal = item_of(arguments, 5);
  const std::optional<double> dropout_p = number_of(item_of(arguments, 4));
  if (!PyBool_Check(is_causal.ptr()) || !PyBool_Check(enable_gqa.ptr()) || !dropout_p ||
      tensors[0].is_none() || holds(torch.has_function_mode) || !is_direct(tensors) ||
      !is_on_cpu_or_gpu(*tensors[0].exported())) {
    return nb::none();
  }

  std::array<std::int64_t, 4 * (1 + 2 * Extents::kMaxRank) + 3> words;
  auto* next = words.data();
  Bits flags;
  for (const TensorArgument& tensor : tensors) {
    flags.add(tensor.is_none());
    flags.add(requires_grad(tensor));
    if (tensor.is_none()) continue;
    const DLTensor& x = *tensor.exported();
    if (x.ndim > Extents::kMaxRank) return nb::none();
    Bits header;
    for (const int field : std::array<int, 5>{x.ndim, x.dtype.code, x.dtype.bits,
                                              x.device.device_type, x.device.device_id}) {
      header.add(field & 0xff, 8);
    }
    *next++ = header.word;
    next = std::copy_n(x.strides, x.ndim, std::copy_n(x.shape, x.ndim, next));
  }
  for (const bool flag :
       {is_causal.is(Py_True), enable_gqa.is(Py_True), holds(torch.is_grad_enabled)}) {
    flags.add(flag);
  }
  for (const nb::handle function : torch.switches) flags.add(holds(function));
  const nb::object order = owned(PyObject_CallNoArgs(torch.priority_order.ptr()));
  for (Py_ssize_t i = 0, count = PyList_Size(order.ptr()); i < count; ++i) {
    flags.add(PyLong_AsLong(PyList_GetItem(order.ptr(), i)) & 0xf, 4);
  }
  const nb::handle casting = autocast_device(*tensors[0].exported());
  *next++ = flags.word;
  *next++ = std::bit_cast<std::int64_t>(*dropout_p);
  // There is one object for each type.
  *next++ = casting ? std::bit_cast<std::int64_t>(torch.autocast_dtype(casting).ptr()) : 0;
  return nb::bytes(words.data(), (next - words.data()) * sizeof(std::int64_t));
}

/// Whether `sizes` is a tuple or a list that holds the last one or more sizes of `tensor`.
bool ends_with(const DLTensor& tensor, nb::handle sizes) {
  const bool is_tuple = nb::isinstance<nb::tuple>(sizes);
  if (!is_tuple && !nb::isinstance<nb::list>(sizes)) return false;
  const Py_ssize_t count = is_tuple ? PyTuple_Size(sizes.ptr()) : PyList_Size(sizes.ptr());
  for (Py_ssize_t i = 0; i < count && count <= tensor.ndim; ++i) {
    PyObject* const size = (is_tuple ? PyTuple_GetItem : PyList_GetItem)(sizes.ptr(), i);
    int overflow = 0;
    if (!PyLong_CheckExact(size) ||
        PyLong_AsLongLongAndOverflow(size, &overflow) != tensor.shape[tensor.ndim - count + i]) {
      return false;
    }
  }
  return count > 0 && count <= tensor.ndim;
}

/// All that decides how `rapt.enable` routes a call of PyTorch's norms, as an int. Of the input's
/// size, that is only whether it has `least` elements. None unless the call is direct, nothing
/// intercepts it, and `shape` fits the input. False if `staying` has it: then it need not be
/// direct, which takes longest to find out.
nb::object kind_of_norm(bool centred, nb::handle input, nb::handle shape, nb::handle weight,
                        nb::handle bias, std::int64_t least, const nb::set& staying) {
  const std::array<TensorArgument, 3> tensors{input, weight, bias};
  const auto is_known = [](const TensorArgument& x) {
    return x.is_none() || (x.has_plain_type() && x.exported() != nullptr);
  };
  if (input.is_none() || holds(torch.has_function_mode) ||
      !std::ranges::all_of(tensors, is_known)) {
    return nb::none();
  }
  const DLTensor& x = *tensors[0].exported();
  if (!is_on_cpu_or_gpu(x) || !ends_with(x, shape)) return nb::none();

  Bits kind;
  for (const TensorArgument& tensor : tensors) {
    const DLDataType dtype = tensor.is_none() ? DLDataType{} : tensor.exported()->dtype;
    kind.add(dtype.code, 8);
    kind.add(dtype.bits, 8);
  }
  std::int64_t elements = 1;
  bool is_contiguous = true;
  for (int axis = x.ndim - 1; axis >= 0; --axis) {
    is_contiguous = is_contiguous && (x.shape[axis] == 1 || x.strides[axis] == elements);
    elements *= x.shape[axis];
  }
  for (const bool flag :
       {centred, is_recorded(tensors), elements >= least, is_contiguous || elements == 0,
        nb::len(shape) == 1, x.device.device_type == kDLCUDA, autocast_device(x).is_valid()}) {
    kind.add(flag);
  }
  const nb::object number = nb::int_(kind.word);
  if (PySet_Contains(staying.ptr(), number.ptr()) == 1) return nb::bool_(false);
  return is_direct(tensors) ? number : nb::none();
}

}  // namespace

bool requires_grad(nb::handle tensor) {
  return !tensor.is_none() &&
         truth_of(owned(PyObject_GetAttr(tensor.ptr(), torch.requires_grad_name.ptr())));
}

std::optional<bool> direct_route(std::span<const TensorArgument> tensors) {
  if (!is_direct(tensors)) return std::nullopt;
  return is_recorded(tensors);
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
      .has_function_mode = keep("_is_torch_function_mode_enabled"),
      .is_any_autocast_enabled = keep("_is_any_autocast_enabled"),
      .is_autocast_enabled = keep("is_autocast_enabled"),
      .autocast_dtype = keep("get_autocast_dtype"),
      .cpu_name = PyUnicode_InternFromString("cpu"),
      .cuda_name = PyUnicode_InternFromString("cuda"),
      .switches = {keep("_get_deterministic_algorithms"),
                   keep("_get_deterministic_algorithms_warn_only"), keep("_get_flash_sdp_enabled"),
                   keep("_get_mem_efficient_sdp_enabled"), keep("_get_cudnn_sdp_enabled"),
                   keep("_get_math_sdp_enabled"), keep("_get_overrideable_sdp_enabled")},
      .priority_order = keep("_get_sdp_priority_order")};

  const auto or_none = nb::arg().none();
  module.def("direct_route", &route_of_tuple);
  module.def("kind_of_call", &kind_of_call, nb::arg(), or_none);
  module.def("kind_of_norm", &kind_of_norm, nb::arg(), or_none, or_none, or_none, or_none,
             nb::arg(), nb::arg());
  module.def("are_plain", &are_plain);
  module.def("regular_order", &regular_order, or_none, or_none, or_none, nb::arg());
}

}  // namespace rapt::python
