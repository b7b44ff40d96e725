#pragma once

#include "rules/basics.hpp"

namespace rapt::cuda {

/// The driver's CUtensorMap, which device code cannot include.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

}  // namespace rapt::cuda
