// Forward mode, as the back ends and the binding see it.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include <rapt/tangent.hpp>

#include "core/operand_table.hpp"
#include "core/problem.hpp"

namespace rapt {

/// Where an `AttentionTangents` has the tangent of a row of the operand table.
struct TangentOperand {
  std::size_t row;
  Member<AttentionTangents, std::optional<View>> view;
};

/// One for each differentiable tensor, in the order of the operand table.
inline constexpr auto kTangentOperands = [] {
  using In = AttentionTangents;
  std::array<TangentOperand, 7 + kMaxScoreTensors> all{
      {{row_of("q"), &In::q},
       {row_of("k"), &In::k},
       {row_of("v"), &In::v},
       {row_of("bias"), &In::bias},
       {row_of("second_bias"), &In::second_bias},
       {row_of("sinks"), &In::sinks},
       {row_of("alibi_slopes"), &In::alibi_slopes}}};
  for (std::size_t i = 0; i < kMaxScoreTensors; ++i) {
    all.at(all.size() - kMaxScoreTensors + i) = {kFirstTable + i, {&In::score_tensors, i}};
  }
  return all;
}();
static_assert(std::ranges::count_if(kOperands, [](const Operand& row) {
                return row.gradient.view.exists();
              }) == std::ssize(kTangentOperands));

/// Here a bias, a captured tensor or a table has `gradient` set if it has a tangent. The score
/// program then holds the derivatives by it.
struct TangentProblem : Problem {
  bool q_tangent = false;
  bool k_tangent = false;
  bool v_tangent = false;

  [[nodiscard]] bool has_bias_tangent(int which) const {
    return bias.at(which).value_or(BiasSpec{}).gradient;
  }
  /// Whether the scores have a tangent.
  [[nodiscard]] bool moves_scores() const {
    return q_tangent || k_tangent || has_bias_tangent(0) || has_bias_tangent(1) ||
           differentiates_captured() || program.lookup_count > 0;
  }
};

/// Its `tangents` are `Operands` too. Each of their tensors is the tangent of the same one in
/// `operands`, or absent.
class TangentBackend {
 public:
  virtual ~TangentBackend() = default;

  /// Otherwise it writes only the tangents, and an ordinary forward pass runs before it.
  [[nodiscard]] virtual bool writes_outputs() const = 0;
  [[nodiscard]] virtual std::size_t saved_bytes() const = 0;
  [[nodiscard]] virtual std::size_t workspace_bytes(const Operands& operands,
                                                    const Operands& tangents) const = 0;
  [[nodiscard]] virtual std::string explain() const = 0;
  [[nodiscard]] virtual std::string_view family() const = 0;

  virtual void run(const Operands& operands, const Operands& tangents,
                   const Context& context) const = 0;
};

namespace cpu {
std::unique_ptr<TangentBackend> plan_tangent(const TangentProblem& problem);
}
namespace cuda {
std::unique_ptr<TangentBackend> plan_tangent(const TangentProblem& problem);
}

}  // namespace rapt
