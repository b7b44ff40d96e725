// Which keys a query's list chooses: the meaning of `key_indices` and `index_block`.
#pragma once

#include "rules/sequence.hpp"

namespace rapt {

// In place of a key. Both are negative.
inline constexpr int kNoKey = -1;
inline constexpr int kBadKey = -2;  ///< The entry starts at or past the end of its sequence.

/// The shape of a call's lists. A list has a slot for each key that it could choose: slot s is key
/// s % block of entry s / block.
struct KeyChoice {
  int entries = 0;      ///< In each list. It may be 0.
  int block = 1;        ///< The keys that one entry chooses.
  bool shared = false;  ///< The lists' head axis is 1: one list serves all key heads.

  /// At most `kMaxRows`.
  [[nodiscard]] constexpr int slots() const { return entries * block; }
};

/// Key `within` of the block that `entry` names, in a sequence of `k_rows` keys.
constexpr int chosen_key(i64 entry, int within, int block, int k_rows) {
  if (entry < 0) return kNoKey;
  if (entry >= k_rows || entry * block >= k_rows) return kBadKey;
  const int key = static_cast<int>(entry) * block + within;
  return key < k_rows ? key : kNoKey;
}

/// Whether `key` is a key, and lies in the band (causal or window) of query `row`. An entry is bad
/// whether or not the band would hide it, so test for `kBadKey` first.
constexpr bool sees_key(const Sequence& sequence, int row, int key) {
  return key >= 0 && sequence.low <= key - row && key - row <= sequence.high;
}

/// The list of one query and key head. Keys count from the start of the sequence, before any page
/// table. A kernel that makes `choice` from constants divides by a constant.
struct KeyList {
  const Strided& indices;
  KeyChoice choice;
  i64 start;
  int k_rows;

  /// `row` counts from the start of the sequence, and must be in use.
  constexpr KeyList(const Strided& indices, KeyChoice choice, const Sequence& sequence, int kv_head,
                    int row)
      : indices(indices),
        choice(choice),
        start(indices.offset(sequence.batch, kv_head, sequence.q_start + row)),
        k_rows(sequence.k_rows) {}

  /// As the caller wrote it. `index` is below `choice.entries`.
  [[nodiscard]] i64 entry(int index) const {
    return indices.integer(start + index * indices.column);
  }

  /// A key, `kNoKey` or `kBadKey`. Slots past the list's end, as in a last tile, hold `kNoKey`.
  [[nodiscard]] int key(int slot) const {
    if (slot >= choice.slots()) return kNoKey;
    auto index = static_cast<u32>(slot);
    const int within = divmod(index, choice.block);
    return chosen_key(entry(static_cast<int>(index)), within, choice.block, k_rows);
  }
};

}  // namespace rapt
