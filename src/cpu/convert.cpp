#include "cpu/convert.hpp"

namespace rapt::cpu {

void load_floats(Elements from, float* to) {
  dispatch([&]<Isa isa> { load_floats<isa>(from, to); });
}

void store_floats(const float* from, Elements to) {
  dispatch([&]<Isa isa> { store_floats<isa>(from, to); });
}

}  // namespace rapt::cpu
