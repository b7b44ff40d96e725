// What the core asks of a back end to append to a cache. There is at least one sequence.
#pragma once

#include <rapt/tensor.hpp>

#include "rules/append.hpp"

namespace rapt {

namespace cpu {
void append_kv(const Append& append, const Context& context);
}  // namespace cpu

namespace cuda {
void append_kv(const Append& append, int device, const Context& context);
}  // namespace cuda

}  // namespace rapt
