#include "cpu/convert.hpp"

#include "cpu/kernels/elements.hpp"

namespace rapt::cpu {

using namespace RAPT_ISA;

template <>
void load_floats<kIsa>(Elements from, float* to) {
  with_element(from.type, [&]<class T> {
    for_each_vector(from.count, from.stride, [&](int column, i64 stride, int left) {
      store(to + column, load(static_cast<const T*>(from.first) + column * stride, stride, left));
    });
  });
}

template <>
void store_floats<kIsa>(const float* from, Elements to) {
  with_element(to.type, [&]<class T> {
    for_each_vector(to.count, to.stride, [&](int column, i64 stride, int left) {
      store(static_cast<T*>(to.first) + column * stride, stride, left,
            load(from + column, 1, left));
    });
  });
}

}  // namespace rapt::cpu
