// The operand table: one row for each input tensor of an attention call.
//
// Validation, the plan cache's key, the Python binding and PyTorch's operator schemas all loop over
// it. Exported programs store calls of those operators, so a new row goes last.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include <rapt/attention.hpp>

namespace rapt {

/// Points to a member of `Struct` that is a `View` or an optional one, or to none.
template <class Struct>
class ViewMember {
 public:
  constexpr ViewMember() = default;
  constexpr ViewMember(View Struct::*member) : required_(member) {}
  constexpr ViewMember(std::optional<View> Struct::*member) : optional_(member) {}

  [[nodiscard]] constexpr bool exists() const { return is_required() || optional_ != nullptr; }
  [[nodiscard]] constexpr bool is_required() const { return required_ != nullptr; }

  /// Null if `views` does not have it.
  [[nodiscard]] const View* in(const Struct& views) const {
    if (is_required()) return &(views.*required_);
    const std::optional<View>& view = views.*optional_;
    return view ? &*view : nullptr;
  }
  View& set(Struct& views, const View& view) const {
    return is_required() ? views.*required_ = view : (views.*optional_).emplace(view);
  }

 private:
  View Struct::*required_ = nullptr;
  std::optional<View> Struct::*optional_ = nullptr;
};

struct Operand {
  /// "..." stands for the batch axes.
  enum class Axes : std::uint8_t {
    queries,         ///< (..., Sq, H, D) in the call's layout, or packed.
    keys,            ///< (..., Sk, Hk, D) in the call's layout, packed or paged.
    scores,          ///< Broadcasts to (..., H, Sq, Sk).
    heads,           ///< (H).
    batch_heads,     ///< (H) or (..., H).
    batch_kv_heads,  ///< Broadcasts to (..., Hk).
    batch,           ///< (...).
    offsets,         ///< (n + 1), for n packed sequences.
    pages,           ///< (..., pages).
    single,          ///< One element.
  };
  enum class Types : std::uint8_t { floats, floats_or_fp8, float32, integers, int64, boolean };

  const char* name;  ///< In the operator schemas. Its gradient's is "d" and this.
  Types types;
  Axes axes;
  ViewMember<AttentionInputs> input;
  ViewMember<AttentionGradients> gradient{};
  /// The option that asks a plan for the gradient. Null if every plan for training can compute it.
  bool AttentionOptions::*request = nullptr;
  /// What forward saves depends on `request`, so backward alone cannot add this gradient.
  bool request_in_forward = false;
  const char* label = name;  ///< In error messages.
};

inline constexpr auto kOperands = [] {
  using enum Operand::Axes;
  using enum Operand::Types;
  using In = AttentionInputs;
  using Out = AttentionGradients;
  using Options = AttentionOptions;
  return std::to_array<Operand>({
      {"q", floats_or_fp8, queries, &In::q, &Out::dq},
      {"k", floats_or_fp8, keys, &In::k, &Out::dk},
      {"v", floats_or_fp8, keys, &In::v, &Out::dv},
      {"bias", floats, scores, &In::bias, &Out::dbias, &Options::bias_gradient},
      {"second_bias", floats, scores, &In::second_bias, &Out::dsecond_bias,
       &Options::second_bias_gradient, /*request_in_forward=*/false, /*label=*/"bias[1]"},
      {"sinks", floats, heads, &In::sinks, &Out::dsinks},
      {"mask", boolean, scores, &In::mask},
      {"alibi_slopes", floats, batch_heads, &In::alibi_slopes, &Out::dalibi_slopes,
       &Options::alibi_gradient, /*request_in_forward=*/true},
      {"dropout_key", int64, single, &In::dropout_key},
      {"cu_seqlens_q", integers, offsets, &In::cu_seqlens_q},
      {"cu_seqlens_k", integers, offsets, &In::cu_seqlens_k},
      {"seqlens_q", integers, batch, &In::seqlens_q},
      {"seqlens_k", integers, batch, &In::seqlens_k},
      {"q_offsets", integers, batch, &In::q_offsets, {}, {}, {}, /*label=*/"q_offset"},
      {"page_table", integers, pages, &In::page_table},
      {"q_descale", float32, batch_kv_heads, &In::q_descale},
      {"k_descale", float32, batch_kv_heads, &In::k_descale},
      {"v_descale", float32, batch_kv_heads, &In::v_descale},
  });
}();

/// The number of a row. An unknown name does not compile.
consteval std::size_t operand_index(std::string_view name) {
  std::size_t index = 0;
  while (name != kOperands.at(index).name) ++index;
  return index;
}

/// Calls `visit(row, index)` for each row. The loop is unrolled, so that the compiler knows the
/// row, and an absent tensor costs one test.
template <class Visit>
[[gnu::always_inline]] inline void for_each_operand(const Visit& visit) {
#pragma GCC unroll 32
  for (std::size_t index = 0; index < kOperands.size(); ++index) visit(kOperands[index], index);
}

}  // namespace rapt
