#include "plans.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <list>
#include <optional>

namespace rapt::python {
namespace {

constexpr std::size_t kMostPlans = 16;

bool alike(const View& a, const View& b) { return a.dtype == b.dtype && a.shape == b.shape; }

bool alike(const PackedMask& a, const PackedMask& b) { return a.shape == b.shape; }

template <class T>
bool alike(const std::optional<T>& a, const std::optional<T>& b) {
  return a && b ? alike(*a, *b) : !a && !b;
}

/// Whether they agree in all that a plan reads: presence, shapes and types.
bool alike(const AttentionInputs& a, const AttentionInputs& b) {
  // Naming every member makes this fail to compile when one is added.
  const auto& [q, k, v, mask, packed_mask, bias, second_bias, alibi_slopes, sinks, dropout_key,
               cu_seqlens_q, cu_seqlens_k, seqlens_q, seqlens_k, q_offsets, page_table, q_descale,
               k_descale, v_descale] = a;
  return alike(k, b.k) && alike(q, b.q) && alike(v, b.v) && alike(mask, b.mask) &&
         alike(packed_mask, b.packed_mask) && alike(bias, b.bias) &&
         alike(second_bias, b.second_bias) && alike(alibi_slopes, b.alibi_slopes) &&
         alike(sinks, b.sinks) && alike(dropout_key, b.dropout_key) &&
         alike(cu_seqlens_q, b.cu_seqlens_q) && alike(cu_seqlens_k, b.cu_seqlens_k) &&
         alike(seqlens_q, b.seqlens_q) && alike(seqlens_k, b.seqlens_k) &&
         alike(q_offsets, b.q_offsets) && alike(page_table, b.page_table) &&
         alike(q_descale, b.q_descale) && alike(k_descale, b.k_descale) &&
         alike(v_descale, b.v_descale);
}

/// The two zeros are equal, but as a scale they give gradients of different signs.
bool alike(const AttentionOptions& a, const AttentionOptions& b) {
  return a == b && std::signbit(a.scale.value_or(0)) == std::signbit(b.scale.value_or(0));
}

struct Recent {
  AttentionOptions options;
  AttentionInputs inputs;  ///< Their data is never read.
  AttentionPlan plan;
};

}  // namespace

AttentionPlan plan_for(const AttentionInputs& inputs, const AttentionOptions& options) {
  if (!warm_targets().empty()) return make_plan<AttentionPlan>(inputs, options);

  // The last one used comes first. The GIL guards it, and a daemon thread may outlive the statics.
  static auto& recents = *new std::list<Recent>;

  const auto found = std::ranges::find_if(recents, [&](const Recent& recent) {
    return alike(recent.options, options) && alike(recent.inputs, inputs);
  });
  if (found != recents.end()) {
    recents.splice(recents.begin(), recents, found);
    return found->plan;
  }
  auto plan = make_plan<AttentionPlan>(inputs, options);
  recents.push_front({options, inputs, plan});
  if (recents.size() > kMostPlans) recents.pop_back();
  return plan;
}

}  // namespace rapt::python
