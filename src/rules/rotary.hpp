// Which angles turn a row in a call of `rotary`. A row is one head of one token.
#pragma once

#include "rules/pairing.hpp"
#include "rules/rows.hpp"

namespace rapt {

/// A tensor of (sequence, index, column), with strides in elements.
struct SequenceTensor : RowTensor {
  i64 step = 0;  ///< From one index to the next. `rows` takes the number of a sequence.

  [[nodiscard]] constexpr i64 offset(i64 sequence, i64 index) const {
    return rows(sequence) + index * step;
  }
};

struct TokenPlace {
  i64 sequence = 0;
  i64 index = 0;  ///< Within its sequence.
  i64 position = 0;
};

struct RotaryTables {
  SequenceTensor cos;  ///< By position and pair.
  SequenceTensor sin;
  SequenceTensor positions;  ///< By token. If it is absent, a token's position is its index.
  i64 length = 0;            ///< The positions that the tables hold.
  i64 tokens = 0;            ///< In a sequence.
  i64 heads = 0;
  int pairs = 0;
  float sign = 1;  ///< Of the angles. The backward pass turns them back.

  /// Tokens are counted through all the sequences.
  [[nodiscard]] TokenPlace place_of(u64 token) const {
    const auto sequence = static_cast<i64>(token / static_cast<u64>(tokens));
    const i64 index = static_cast<i64>(token) - sequence * tokens;
    if (positions.data == nullptr) return {sequence, index, index};
    const Strided given{.data = positions.data, .type = positions.type};
    return {sequence, index, given.integer(positions.offset(sequence, index))};
  }

  [[nodiscard]] constexpr bool holds(i64 position) const {
    return 0 <= position && position < length;
  }
};

}  // namespace rapt
