#pragma once

#include <cstddef>

#include <rapt/attention.hpp>

namespace rapt {

/// The workspace that `attention_weights` needs for these views. It is 0 on the CPU.
RAPT_API std::size_t attention_weights_workspace_bytes(const AttentionInputs& inputs,
                                                       const View& weights,
                                                       const AttentionOptions& options);

/// Writes the probabilities by which attention with these inputs and options multiplies the values,
/// after dropout. Hidden scores, unused rows and rows that see no key are 0.
///
/// `weights` is (..., H, Sq, Sk), of q's type or float32, with any strides. If its head axis is 1,
/// it takes the mean over the heads. On a packed side its extent is the caller's to choose, and
/// limits the length of a sequence, as that of a bias does.
///
/// `inputs.v` is ignored, and so are the options that concern other results or gradients. Paged and
/// fp8 keys are refused. The first call of a kind compiles its kernel.
RAPT_API void attention_weights(const AttentionInputs& inputs, const View& weights,
                                const AttentionOptions& options, const Context& context = {});

}  // namespace rapt
