// The attention plans of recent calls. A model repeats a few shapes, layer after layer.
#pragma once

#include <rapt/attention.hpp>

namespace rapt::python {

/// The same as `AttentionPlan(inputs, options)`. The caller holds the GIL.
AttentionPlan plan_for(const AttentionInputs& inputs, const AttentionOptions& options);

}  // namespace rapt::python
