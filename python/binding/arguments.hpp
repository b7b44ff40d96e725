// Reading a call of attention. It arrives as two tuples, laid out as in rapt/_call.py, and a third,
// `needs`, which says which tensors need a gradient and is empty in inference.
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

/// The items of `needs`.
enum GradientSlot : std::uint8_t {
  kDq,
  kDk,
  kDv,
  kDbias,
  kDsecondBias,
  kDsinks,
  kDalibiSlopes,
  kGradientSlots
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

/// `needs`, read once. An item that it lacks is false.
class Needs {
 public:
  Needs() = default;
  explicit Needs(const nb::tuple& needs);

  [[nodiscard]] bool training() const { return training_; }
  [[nodiscard]] bool operator[](GradientSlot slot) const { return needed_[slot]; }

 private:
  bool training_ = false;
  std::array<bool, kGradientSlots> needed_{};
};

AttentionInputs read_inputs(const Call& call, const Tensors& tensors, const Options& options,
                            const Needs& needs);
AttentionOptions read_options(Device device, const Options& options, const Needs& needs);

}  // namespace rapt::python
