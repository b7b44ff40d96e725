// The operand table: one row for each input tensor of an attention call.
//
// Validation, the plan cache's key, the Python binding and PyTorch's operator schemas all loop over
// it. Exported programs store calls of those operators, so a new row goes last.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include <rapt/attention.hpp>

#include "core/check.hpp"
#include "rules/score.hpp"

namespace rapt {

/// Points to a member of `Struct`, to one of its items for the score function's tensors, or to
/// none.
template <class Struct, class T>
class Member {
 public:
  using Items = std::array<T, kMaxScoreTensors>;

  constexpr Member() = default;
  constexpr Member(T Struct::*member) : single_(member) {}
  constexpr Member(Items Struct::*items, std::size_t index) : items_(items), index_(index) {}

  [[nodiscard]] constexpr bool exists() const { return single_ != nullptr || items_ != nullptr; }
  [[nodiscard]] auto& of(auto& object) const {
    return single_ != nullptr ? object.*single_ : (object.*items_)[index_];
  }

 private:
  T Struct::*single_ = nullptr;
  Items Struct::*items_ = nullptr;
  std::size_t index_ = 0;
};

/// The same for a `View` that is required or optional.
template <class Struct>
class ViewMember {
 public:
  constexpr ViewMember() = default;
  constexpr ViewMember(View Struct::*member) : required_(member) {}
  constexpr ViewMember(std::optional<View> Struct::*member) : optional_(member) {}
  constexpr ViewMember(auto items, std::size_t index) : optional_(items, index) {}

  [[nodiscard]] constexpr bool exists() const { return is_required() || optional_.exists(); }
  [[nodiscard]] constexpr bool is_required() const { return required_ != nullptr; }

  /// Null if `views` does not have it.
  [[nodiscard]] const View* in(const Struct& views) const {
    if (is_required()) return &(views.*required_);
    const std::optional<View>& view = optional_.of(views);
    return view ? &*view : nullptr;
  }
  View& set(Struct& views, const View& view) const {
    return is_required() ? views.*required_ = view : optional_.of(views).emplace(view);
  }

 private:
  View Struct::*required_ = nullptr;
  Member<Struct, std::optional<View>> optional_;
};

struct Operand {
  /// "..." stands for the batch axes.
  enum class Axes : std::uint8_t {
    queries,   ///< (..., Sq, H, D) in the call's layout, or packed.
    keys,      ///< (..., Sk, Hk, D) in the call's layout, packed or paged.
    scores,    ///< Broadcasts to (..., H, Sq, Sk).
    heads,     ///< (H).
    captured,  ///< (H) or (..., H). The score program reads it, from `Operands::captured`.
    kv_heads,  ///< Broadcasts to (..., Hk).
    batch,     ///< (...).
    offsets,   ///< (n + 1), for n packed sequences.
    pages,     ///< (..., pages).
    lists,     ///< (..., Sq, Hk or 1, n) in either layout, or packed like q.
    single,    ///< One element.
    any,       ///< A table of the score function.
  };

  struct Gradient {
    const char* name = nullptr;
    ViewMember<AttentionGradients> view{};
    /// The option that asks a plan for it. None if every plan for training can compute it.
    Member<AttentionOptions, bool> request{};
  };

  const char* name;  ///< In the operator schemas.
  Types types;
  Axes axes;
  ViewMember<AttentionInputs> input;
  Gradient gradient{};
  const char* label = name;  ///< In error messages.
};

inline constexpr auto kOperands = [] {
  using enum Operand::Axes;
  using In = AttentionInputs;
  using Out = AttentionGradients;
  using Ask = AttentionOptions;
  const auto table = [](std::size_t i, const char* gradient, const char* label) -> Operand {
    constexpr Types kTypes{DType::boolean, DType::int32,    DType::int64,
                           DType::float16, DType::bfloat16, DType::float32};
    return {gradient + 1,
            kTypes,
            any,
            {&In::score_tensors, i},
            {gradient, {&Out::dscore_tensors, i}, {&Ask::score_tensor_gradients, i}},
            label};
  };
  // clang-format off
  return std::to_array<Operand>({
      {"q", kFloatsOrFp8, queries, &In::q, {"dq", &Out::dq}},
      {"k", kFloatsOrFp8, keys, &In::k, {"dk", &Out::dk}},
      {"v", kFloatsOrFp8, keys, &In::v, {"dv", &Out::dv}},
      {"bias", kFloats, scores, &In::bias, {"dbias", &Out::dbias, &Ask::bias_gradient}},
      {"second_bias", kFloats, scores, &In::second_bias,
       {"dsecond_bias", &Out::dsecond_bias, &Ask::second_bias_gradient}, /*label=*/"bias[1]"},
      {"sinks", kFloats, heads, &In::sinks, {"dsinks", &Out::dsinks}},
      {"mask", DType::boolean, scores, &In::mask},
      {"alibi_slopes", kFloats, captured, &In::alibi_slopes,
       {"dalibi_slopes", &Out::dalibi_slopes, &Ask::alibi_gradient}},
      {"dropout_key", DType::int64, single, &In::dropout_key},
      {"cu_seqlens_q", kIntegers, offsets, &In::cu_seqlens_q},
      {"cu_seqlens_k", kIntegers, offsets, &In::cu_seqlens_k},
      {"seqlens_q", kIntegers, batch, &In::seqlens_q},
      {"seqlens_k", kIntegers, batch, &In::seqlens_k},
      {"q_offsets", kIntegers, batch, &In::q_offsets, {}, /*label=*/"q_offset"},
      {"page_table", kIntegers, pages, &In::page_table},
      {"q_descale", DType::float32, kv_heads, &In::q_descale},
      {"k_descale", DType::float32, kv_heads, &In::k_descale},
      {"v_descale", DType::float32, kv_heads, &In::v_descale},
      table(0, "dscore_tensor0", "score_tensors[0]"),
      table(1, "dscore_tensor1", "score_tensors[1]"),
      table(2, "dscore_tensor2", "score_tensors[2]"),
      table(3, "dscore_tensor3", "score_tensors[3]"),
      table(4, "dscore_tensor4", "score_tensors[4]"),
      table(5, "dscore_tensor5", "score_tensors[5]"),
      table(6, "dscore_tensor6", "score_tensors[6]"),
      table(7, "dscore_tensor7", "score_tensors[7]"),
      {"key_indices", kIntegers, lists, &In::key_indices},
  });
  // clang-format on
}();

/// One item for each row of the table.
template <class T>
using PerOperand = std::array<T, kOperands.size()>;

/// The index of a row. An unknown name does not compile.
consteval std::size_t row_of(std::string_view name) {
  std::size_t index = 0;
  while (name != kOperands.at(index).name) ++index;
  return index;
}

/// The number by which the score program knows a captured tensor: how many rows before it are such.
constexpr int captured_index(std::size_t row) {
  return std::ranges::count(std::span(kOperands).first(row), Operand::Axes::captured,
                            &Operand::axes);
}
inline constexpr std::size_t kFirstTable = row_of("score_tensor0");
static_assert(kMaxScoreTensors == kMaxTables);
static_assert(captured_index(kOperands.size()) <= kMaxCaptured);

/// Calls `visit(row, index)` for each row. The loop is unrolled, so that the compiler knows the
/// row, and an absent tensor costs one test.
[[gnu::always_inline]] inline void for_each_operand(const auto& visit) {
#pragma GCC unroll 32
  for (std::size_t index = 0; index < kOperands.size(); ++index) visit(kOperands[index], index);
}

/// The items of the captured tensors, by `captured_index`.
template <class T>
std::array<T, kMaxCaptured> captured_items(const PerOperand<T>& items) {
  std::array<T, kMaxCaptured> result{};
  std::size_t next = 0;
  for_each_operand([&](const Operand& row, std::size_t index) {
    if (row.axes == Operand::Axes::captured) result[next++] = items[index];
  });
  return result;
}

}  // namespace rapt
