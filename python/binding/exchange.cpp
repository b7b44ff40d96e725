#include "exchange.hpp"

#include <array>
#include <cstdint>
#include <span>
#include <string>

#include <rapt/system.hpp>

namespace rapt::python {
namespace {

struct ElementType {
  DLDataTypeCode code;
  const char* name;  ///< In the torch module.
};

// In the order of DType.
constexpr auto kElementTypes = std::to_array<ElementType>({{kDLBool, "bool"},
                                                           {kDLInt, "int32"},
                                                           {kDLInt, "int64"},
                                                           {kDLFloat, "float16"},
                                                           {kDLBfloat, "bfloat16"},
                                                           {kDLFloat, "float32"},
                                                           {kDLFloat8_e4m3fn, "float8_e4m3fn"}});

// Never released: they would otherwise be destroyed after the interpreter.
struct TorchObjects {
  const DLPackExchangeAPI* exchange = nullptr;
  nb::handle tensor_type;
  nb::handle parameter_type;
  nb::handle get_num_threads;
  nb::handle is_neg;
  std::array<nb::handle, kElementTypes.size()> dtypes;
  nb::handle uint8;
  nb::handle module;
  nb::handle allocator_name;
  nb::handle default_allocator;
  // What PyTorch's compiled code allocates with. They skip the dispatcher, and take no device.
  nb::handle allocate_on_cpu;
  nb::handle allocate_on_current_gpu;
  nb::handle current_gpu;  ///< None in a build of PyTorch without CUDA.
};
TorchObjects torch;

std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

std::optional<Device> device_of(const DLTensor& tensor) {
  if (tensor.device.device_type == kDLCUDA) return Device::cuda(tensor.device.device_id);
  if (tensor.device.device_type == kDLCPU) return Device::cpu();
  return std::nullopt;
}

void* data_of(const DLTensor& tensor) {
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

const DLTensor& exported(const TensorArgument& object, const char* name) {
  if (const DLTensor* tensor = object.exported()) return *tensor;
  if (!is_tensor(object)) reject(object, name, "a tensor");
  bad_type(name, " must be a dense tensor with memory of its own, not a sparse, nested, meta or ",
           "wrapped one");
}

/// Makes Python tuples, with a cache of one result, which is never released.
class RecentTuple {
 public:
  nb::object operator()(const Extents& values) {
    if (!tuple_.is_valid() || values != values_) {
      const nb::handle fresh = PyTuple_New(values.rank());
      if (!fresh.is_valid()) throw nb::python_error();
      for (int axis = 0; axis < values.rank(); ++axis) {
        PyTuple_SetItem(fresh.ptr(), axis, nb::int_(values[axis]).release().ptr());
      }
      tuple_.dec_ref();
      tuple_ = fresh;
      values_ = values;
    }
    return nb::borrow(tuple_);
  }

 private:
  Extents values_;
  nb::handle tuple_;
};

}  // namespace

void bind_exchange(nb::module_& module) {
  const nb::module_ source = nb::module_::import_("torch");
  const auto keep = [](nb::object object) { return object.release(); };
  torch.tensor_type = keep(source.attr("Tensor"));

  const nb::object capsule =
      nb::getattr(torch.tensor_type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    torch.exchange = static_cast<const DLPackExchangeAPI*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  }
  if (torch.exchange == nullptr || torch.exchange->header.version.major != DLPACK_MAJOR_VERSION) {
    const std::string message =
        "Rapt needs PyTorch 2.10 or later, with version 1 of DLPack's exchange API, but found " +
        text_of(source.attr("__version__"));
    throw nb::import_error(message.c_str());
  }

  torch.parameter_type = keep(source.attr("nn").attr("Parameter"));
  torch.is_neg = keep(torch.tensor_type.attr("is_neg"));
  torch.get_num_threads = keep(source.attr("get_num_threads"));
  for (std::size_t i = 0; i < kElementTypes.size(); ++i) {
    torch.dtypes.at(i) = keep(source.attr(kElementTypes.at(i).name));
  }
  torch.uint8 = keep(source.attr("uint8"));

  // Looked up on every call, so that a test can replace it with one that poisons memory.
  torch.module = module;
  torch.allocator_name = PyUnicode_InternFromString("new_empty_strided");
  torch.default_allocator = keep(torch.tensor_type.attr(torch.allocator_name));
  module.attr(torch.allocator_name) = torch.default_allocator;

  const nb::object guards = source.attr("_C").attr("_dynamo").attr("guards");
  torch.allocate_on_cpu = keep(guards.attr("_empty_strided_cpu"));
  torch.allocate_on_current_gpu = keep(guards.attr("_empty_strided_cuda"));
  torch.current_gpu = keep(nb::getattr(source.attr("_C"), "_cuda_getDevice", nb::none()));
}

bool is_tensor(nb::handle object) {
  return TensorArgument(object).has_plain_type() || nb::isinstance(object, torch.tensor_type);
}

const DLTensor* TensorArgument::exported() const {
  if (!exported_) {
    if (!is_tensor(*this)) return nullptr;
    DLTensor tensor{};  // NOLINT(bugprone-invalid-enum-default-initialization): PyTorch fills it.
    if (torch.exchange->dltensor_from_py_object_no_sync(ptr(), &tensor) != 0) {
      PyErr_Clear();
      return nullptr;
    }
    exported_ = tensor;
  }
  return &*exported_;
}

bool TensorArgument::has_plain_type() const {
  return type().is(torch.tensor_type) || type().is(torch.parameter_type);
}

const DLTensor* TensorArgument::plain() const {
  if (!has_plain_type()) return nullptr;
  const DLTensor* const tensor = exported();
  if (tensor == nullptr || (tensor->data == nullptr && !is_empty(*tensor))) return nullptr;
  return nb::cast<bool>(torch.is_neg(nb::handle(*this))) ? nullptr : tensor;
}

std::optional<DType> dtype_named(nb::handle dtype) {
  for (std::size_t i = 0; i < torch.dtypes.size(); ++i) {
    if (dtype.is(torch.dtypes[i])) return static_cast<DType>(i);
  }
  return std::nullopt;
}

std::optional<DType> dtype_of(const DLTensor& tensor) {
  for (std::size_t i = 0; i < kElementTypes.size(); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (tensor.dtype.code == kElementTypes[i].code && tensor.dtype.bits == 8 * size_of(dtype))
      return dtype;
  }
  return std::nullopt;
}

void reject(nb::handle object, const char* name, const char* wanted) {
  const bool brief =
      nb::isinstance<nb::int_>(object) || nb::isinstance<nb::float_>(object) || object.is_none();
  const std::string found =
      brief ? text_of(object) : "of type " + text_of(object.type().attr("__name__"));
  bad_type(name, " must be ", wanted, ", but is ", found);
}

Extents contiguous_strides(const Extents& shape) {
  Extents strides = shape;
  std::int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return strides;
}

Buffer Allocated::buffer() const {
  if (!view || view->data == nullptr) return {};
  std::size_t bytes = size_of(view->dtype);
  for (const std::int64_t size : view->shape) bytes *= static_cast<std::size_t>(size);
  return {view->data, bytes};
}

Call::Call(const TensorArgument& first, const char* name) : first_(first), first_name_(name) {
  const DLTensor& tensor = exported(first, name);
  const std::optional<Device> device = device_of(tensor);
  if (!device) {
    fail(Error::Kind::unsupported, name, " is on ", text_of(first.attr("device")),
         ", but Rapt runs on NVIDIA GPUs and the CPU");
  }
  device_ = *device;
  allocator_ = nb::getattr(torch.module, torch.allocator_name);
  if (!allocator_.is(torch.default_allocator)) return;
  if (device_.kind == Device::Kind::cpu) {
    quick_allocator_ = torch.allocate_on_cpu;
  } else if (nb::cast<int>(torch.current_gpu()) == device_.index) {
    quick_allocator_ = torch.allocate_on_current_gpu;
  }
}

View Call::view(const TensorArgument& tensor, const char* name) const {
  const DLTensor& source = exported(tensor, name);
  if (device_of(source) != device_) {
    bad_value(name, " is on ", text_of(tensor.attr("device")), ", but must be with ", first_name_,
              " on ", text_of(first_.attr("device")));
  }
  const std::optional<DType> dtype = dtype_of(source);
  if (!dtype) {
    bad_type(name, " is ", text_of(tensor.attr("dtype")), ", but Rapt takes float16, bfloat16, ",
             "float32 and float8_e4m3fn values, bool masks, and int32 and int64 lengths");
  }
  return {data_of(source), *dtype, Extents(std::span(source.shape, source.ndim)),
          Extents(std::span(source.strides, source.ndim))};
}

Buffer Call::buffer(const TensorArgument& tensor, const char* name) const {
  const DLTensor& source = exported(tensor, name);
  const bool is_bytes = source.dtype.code == kDLUInt && source.dtype.bits == 8 &&
                        source.ndim == 1 && (source.strides[0] == 1 || source.shape[0] <= 1);
  if (!is_bytes || device_of(source) != device_) {
    bad_value(name, " must hold contiguous bytes on ", text_of(first_.attr("device")),
              ", but holds ", text_of(tensor.attr("dtype")), " on ",
              text_of(tensor.attr("device")));
  }
  if (source.shape[0] == 0) return {};
  return {data_of(source), static_cast<std::size_t>(source.shape[0])};
}

Allocated Call::allocate(DType dtype, const Extents& shape, const Extents& strides) const {
  return allocate_as(torch.dtypes.at(static_cast<std::size_t>(dtype)),
                     {nullptr, dtype, shape, strides});
}

Allocated Call::allocate_like(const std::optional<View>& like) const {
  return like ? allocate(like->dtype, like->shape, contiguous_strides(like->shape)) : Allocated{};
}

Allocated Call::allocate_lse(Extents shape, int terms) const {
  Extents strides = contiguous_strides(shape);
  if (terms > 1) {
    strides.push_back(shape[0] * strides[0]);
    shape.push_back(terms);
  }
  return allocate(DType::float32, shape, strides);
}

Allocated Call::allocate_bytes(std::size_t bytes) const {
  return allocate_as(torch.uint8,
                     {nullptr, DType::boolean, {static_cast<std::int64_t>(bytes)}, {1}});
}

Allocated Call::allocate_as(nb::handle torch_dtype, View view) const {
  // Layers repeat shapes, and making these tuples is 4% of a tiny call. The GIL guards them.
  static RecentTuple recent_shape;
  static RecentTuple recent_strides;
  const nb::object shape = recent_shape(view.shape);
  const nb::object strides = recent_strides(view.strides);
  nb::object tensor = quick_allocator_.is_valid()
                          ? quick_allocator_(shape, strides, torch_dtype)
                          : allocator_(first_, shape, strides, nb::arg("dtype") = torch_dtype);
  view.data = data_of(exported(TensorArgument(tensor), "a new result"));
  Allocated result{std::move(tensor), view};
  if (device_.kind == Device::Kind::cpu) prefer_huge_pages(result.buffer());
  return result;
}

Context Call::context_with(Buffer workspace) const {
  Context context{.workspace = workspace};
  if (device_.kind == Device::Kind::cpu) {
    context.threads = nb::cast<int>(torch.get_num_threads());
  } else if (torch.exchange->current_work_stream(kDLCUDA, device_.index, &context.stream) != 0) {
    throw nb::python_error();
  }
  return context;
}

}  // namespace rapt::python
