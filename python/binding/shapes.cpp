// <rapt/shapes.hpp> for Python, whose sizes are ints or, under a compiler, symbolic.
#include <rapt/shapes.hpp>

#include <utility>
#include <vector>

#include "module.hpp"

namespace rapt::python {
namespace {

struct Size {
  Size(int number) : value(nb::int_(number)) {}
  explicit Size(nb::object object) : value(std::move(object)) {}

  Size operator+(const Size& other) const { return Size(value + other.value); }
  Size operator*(const Size& other) const { return Size(value * other.value); }
  Size operator/(const Size& other) const { return Size(value.floor_div(other.value)); }

  nb::object value;
};

std::vector<Size> shape_of(nb::handle tensor, const char* name) {
  std::vector<Size> shape;
  for (const nb::handle size : nb::getattr(tensor, "shape")) shape.emplace_back(nb::borrow(size));
  if (shape.size() < 3) bad_value(name, " has too few axes");
  return shape;
}

nb::list list_of(const std::vector<Size>& shape) {
  nb::list list;
  for (const Size& size : shape) list.append(size.value);
  return list;
}

}  // namespace

void bind_shapes(nb::module_& module) {
  module.def("result_shapes", [](nb::handle q, nb::handle v, bool heads_first, bool is_float32) {
    const std::vector<Size> out = attention_out_shape(shape_of(q, "q"), shape_of(v, "v"));
    return nb::make_tuple(list_of(out), list_of(attention_lse_shape(out, heads_first)),
                          most_saved_bytes(out, is_float32).value);
  });
  module.def("residual_bytes",
             [](nb::handle out) { return residual_bytes(shape_of(out, "out")).value; });
  module.def("packed_mask_bytes",
             [](nb::handle mask) { return packed_mask_size(shape_of(mask, "mask")).value; });
}

}  // namespace rapt::python
