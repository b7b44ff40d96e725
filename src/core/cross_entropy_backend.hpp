// What the core asks of a back end for `cross_entropy`.
#pragma once

#include <cstddef>

#include <rapt/tensor.hpp>

#include "rules/cross_entropy.hpp"

namespace rapt {

/// A validated call. It may have no rows, or no classes.
struct LossCall {
  Device device;
  i64 rows = 0;
  bool backward = false;
  RowTensor logits{};
  RowTensor dlogits{};
  LossRule rule{};
};

namespace cpu {
void cross_entropy(const LossCall& call, const Context& context);
}  // namespace cpu

namespace cuda {
/// Of a forward pass that reduces.
std::size_t cross_entropy_workspace_bytes(i64 rows);
void cross_entropy(const LossCall& call, const Context& context);
}  // namespace cuda

}  // namespace rapt
