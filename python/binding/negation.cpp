// `Tensor.is_neg` gives up the GIL and takes 100 ns, which for three tensors is 6% of a tiny call.
// So the flag is read where it lies: in the dispatch keys of the `TensorImpl` that the Python
// object points to. No layout is assumed. Both places are found in a probe at import, and checked
// by setting its flag; under a PyTorch where that fails, `is_neg` is called.
#include "negation.hpp"

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>

namespace rapt::python {
namespace {

namespace nb = nanobind;

template <class T>
T read(const void* object, std::size_t offset) {
  T value{};
  std::memcpy(static_cast<void*>(&value), static_cast<const std::byte*>(object) + offset,
              sizeof(T));
  return value;
}

std::optional<std::size_t> find_word(const void* object, std::size_t bytes, std::uint64_t word) {
  for (std::size_t offset = 0; offset + sizeof(word) <= bytes; offset += sizeof(word)) {
    if (read<std::uint64_t>(object, offset) == word) return offset;
  }
  return std::nullopt;
}

struct FlagPlace {
  std::size_t impl_offset = 0;  ///< In the Python object.
  std::size_t keys_offset = 0;  ///< In the `TensorImpl`.
  std::uint64_t bit = 0;

  [[nodiscard]] std::uint64_t keys(nb::handle tensor) const {
    return read<std::uint64_t>(read<const void*>(tensor.ptr(), impl_offset), keys_offset);
  }
};

std::optional<FlagPlace> find_flag(const nb::module_& torch) {
  constexpr std::size_t kMostImplBytes = 208;  // PyTorch asserts this bound on a `TensorImpl`.
  const nb::object internals = torch.attr("_C");
  const nb::object probe = torch.attr("empty")(0, nb::arg("device") = "cpu");
  const auto keys = [&] {
    return nb::cast<std::uint64_t>(internals.attr("_dispatch_keys")(probe).attr("raw_repr")());
  };
  const auto object_bytes = nb::cast<std::size_t>(probe.type().attr("__basicsize__"));
  const auto impl_offset =
      find_word(probe.ptr(), object_bytes, nb::cast<std::uint64_t>(probe.attr("_cdata")));
  if (!impl_offset) return std::nullopt;
  const std::uint64_t plain = keys();
  const auto keys_offset =
      find_word(read<const void*>(probe.ptr(), *impl_offset), kMostImplBytes, plain);
  if (!keys_offset) return std::nullopt;

  internals.attr("_set_neg")(probe, true);
  const FlagPlace place{*impl_offset, *keys_offset, keys() & ~plain};
  if (place.bit == 0 || place.keys(probe) != keys()) return std::nullopt;
  return place;
}

std::optional<FlagPlace> flag_place;

}  // namespace

void bind_negation() {
  try {
    flag_place = find_flag(nb::module_::import_("torch"));
  } catch (const nb::python_error&) {
    flag_place.reset();  // One of those private functions has changed.
  }
}

bool is_negated(nb::handle tensor) {
  if (flag_place) return (flag_place->keys(tensor) & flag_place->bit) != 0;
  return nb::cast<bool>(tensor.attr("is_neg")());
}

}  // namespace rapt::python
