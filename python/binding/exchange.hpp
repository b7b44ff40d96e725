// Tensors, streams and scalars between PyTorch and the library, without linking PyTorch.
//
// Tensors and the current stream cross by DLPack's C exchange API. Results are allocated by
// calling back into PyTorch, so that they are ordinary tensors in its caching allocator.
#pragma once

#include <dlpack.h>
#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include <rapt/shapes.hpp>

#include "core/check.hpp"

namespace rapt::python {

namespace nb = nanobind;

/// Looks up what this file needs in PyTorch, and adds the allocation function to `module`.
void bind_exchange(nb::module_& module);

bool is_tensor(nb::handle object);

/// A borrowed argument that should be a tensor. It remembers its DLPack description.
class TensorArgument : public nb::handle {
 public:
  TensorArgument(nb::handle object = {}) : nb::handle(object) {}

  /// Whether it is a `Tensor` or a `Parameter`, and of no subclass.
  [[nodiscard]] bool has_plain_type() const;
  /// Null unless it is a dense tensor with memory of its own.
  [[nodiscard]] const DLTensor* exported() const;
  /// Null also for a subclass, and if its memory does not hold its values (a negated view).
  [[nodiscard]] const DLTensor* plain() const;

 private:
  mutable std::optional<DLTensor> exported_;
};

/// Unset for a type that Rapt does not have.
std::optional<DType> dtype_of(const DLTensor& tensor);
/// Likewise, for a `torch.dtype`.
std::optional<DType> dtype_named(nb::handle dtype);

inline bool is_empty(const DLTensor& tensor) {
  return std::count(tensor.shape, tensor.shape + tensor.ndim, 0) > 0;
}

/// Throws "`name` must be `wanted`, but is ...", which Python sees as a TypeError.
[[noreturn]] void reject(nb::handle object, const char* name, const char* wanted);

/// A Python bool, int or float. A tensor is refused: reading it would synchronise and would lose
/// its gradient.
template <class T>
T scalar(nb::handle object, const char* name) {
  T value{};
  if (nb::try_cast(object, value, /*convert=*/false)) return value;
  if (!is_tensor(object) && nb::try_cast(object, value)) return value;
  constexpr const char* kNumber = std::is_integral_v<T> ? "a 64-bit int" : "a float";
  reject(object, name, std::is_same_v<T, bool> ? "a bool" : kNumber);
}

/// Borrowed. Under the stable ABI, nanobind's accessors and iterators cost several times as much.
inline nb::handle item_of(const nb::tuple& tuple, std::size_t index) {
  return PyTuple_GetItem(tuple.ptr(), static_cast<Py_ssize_t>(index));
}

/// The first items of a tuple, borrowed, and None for those that it lacks.
template <std::size_t kCount, class Item = nb::handle>
std::array<Item, kCount> unpack(const nb::tuple& tuple) {
  std::array<Item, kCount> items;
  const std::size_t size = tuple.size();
  for (std::size_t i = 0; i < kCount; ++i) items[i] = i < size ? item_of(tuple, i) : Py_None;
  return items;
}

/// A new tensor and a view of it, or None and no view.
struct Allocated {
  nb::object tensor = nb::none();
  std::optional<View> view{};

  [[nodiscard]] Buffer buffer() const;
};

/// One call from Python. Its first tensor sets the device, which all others must share.
class Call {
 public:
  Call(const TensorArgument& first, const char* name);

  [[nodiscard]] Device device() const { return device_; }

  /// Borrows from `tensor`.
  [[nodiscard]] View view(const TensorArgument& tensor, const char* name) const;
  [[nodiscard]] std::optional<View> optional_view(const TensorArgument& tensor,
                                                  const char* name) const {
    if (tensor.is_none()) return std::nullopt;
    return view(tensor, name);
  }
  /// The memory of a contiguous uint8 tensor.
  [[nodiscard]] Buffer buffer(const TensorArgument& tensor, const char* name) const;

  /// An uninitialised tensor on the call's device.
  [[nodiscard]] Allocated allocate(DType dtype, const Extents& shape, const Extents& strides) const;
  /// Contiguous, with the shape and type of `like`. None if that is unset.
  [[nodiscard]] Allocated allocate_like(const std::optional<View>& like) const;
  /// An LSE with one term or, on a further last axis, three. Each term is contiguous.
  [[nodiscard]] Allocated allocate_lse(Extents shape, int terms) const;
  /// An uninitialised uint8 tensor.
  [[nodiscard]] Allocated allocate_bytes(std::size_t bytes) const;
  /// None for a float32 output.
  [[nodiscard]] Allocated allocate_residual(const View& out) const {
    return out.dtype == DType::float32 ? Allocated{} : allocate_bytes(residual_bytes(out.shape));
  }

  /// Calls `work(context)` without the GIL, on PyTorch's current stream or its number of threads.
  void run(std::size_t workspace_bytes, const auto& work) const {
    // Freed on return. The allocator reuses it only for work queued later on the same stream.
    const Allocated workspace = workspace_bytes > 0 ? allocate_bytes(workspace_bytes) : Allocated{};
    const Context context = context_with(workspace.buffer());
    const nb::gil_scoped_release unlocked;
    work(context);
  }

 private:
  [[nodiscard]] Allocated allocate_as(nb::handle torch_dtype, View view) const;
  [[nodiscard]] Context context_with(Buffer workspace) const;

  nb::handle first_;
  const char* first_name_;
  Device device_;
  nb::object allocator_;
  nb::handle quick_allocator_;  ///< Used in place of `allocator_`, unless null.
};

Extents contiguous_strides(const Extents& shape);

}  // namespace rapt::python
