// Reading a call of attention. It arrives as two tuples, laid out as in rapt/_call.py, and a third,
// `needs`, which says which of the first six tensors need a gradient and is empty in inference.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <rapt/attention.hpp>

#include "exchange.hpp"

namespace rapt::python {

enum TensorSlot : std::uint8_t {
  kQ,
  kK,
  kV,
  kBias,
  kSecondBias,
  kSinks,
  kMask,
  kAlibiSlopes,
  kDropoutKey,
  kCuSeqlensQ,
  kCuSeqlensK,
  kSeqlensQ,
  kSeqlensK,
  kQOffsets,
  kPageTable,
  kQDescale,
  kKDescale,
  kVDescale,
  kTensorSlots
};

enum OptionSlot : std::uint8_t {
  kLayout,
  kSwapStrides,
  kCausal,
  kWindowLeft,
  kWindowRight,
  kQOffset,
  kScale,
  kSoftcap,
  kDropoutP,
  kDeterministic,
  kPackedMaskShape,
  kOrigin,
  kOptionSlots
};

using Tensors = std::array<TensorArgument, kTensorSlots>;
using Options = std::array<nb::handle, kOptionSlots>;

bool needs_gradient(const nb::tuple& needs, std::size_t slot);

AttentionInputs read_inputs(const Call& call, const Tensors& tensors, const Options& options,
                            const nb::tuple& needs);
AttentionOptions read_options(Device device, const Options& options, const nb::tuple& needs);

}  // namespace rapt::python
