// Reads a call of attention, which arrives as three tuples: the tensors in the order of the operand
// table, the scalar options in the order of their own table, and `needs`, which says for each
// differentiable tensor whether it needs a gradient. `needs` is empty in inference.
#pragma once

#include <array>

#include <rapt/attention.hpp>

#include "core/operand_table.hpp"
#include "exchange.hpp"

namespace rapt::python {

using Tensors = std::array<TensorArgument, kOperands.size()>;

struct CallOptions : AttentionOptions {
  /// The results have the shape of `layout`, but the memory order of the other layout.
  bool swap_strides = false;
  nb::handle packed_mask_shape;  ///< Unless it is None, `mask` holds the bytes of a packed mask.
};

struct Arguments {
  /// A tuple of tensors or of `needs` may be short. Further options are ignored.
  Arguments(const Tensors& tensors, const nb::tuple& scalars, const nb::tuple& needs);

  Call call;
  CallOptions options;
  AttentionInputs inputs;
  std::array<bool, kOperands.size()> needs_gradient{};  ///< For each row of the table.
};

/// Gives Python the two tables, as `OPERANDS` and `OPTIONS`.
void bind_tables(nb::module_& module);

}  // namespace rapt::python
