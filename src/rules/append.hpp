// Appending keys and values to a cache: which slots, the rotary embedding, and the rounding.
//
// A back end only divides the work among its threads. For each sequence it
//   1. takes its `span`, which is good if `fits` is set and `covers(span)`;
//   2. calls `write_length` once;
//   3. if the span is good, calls `write_token` for each of its `tokens()`.
//
// With slot numbers, each token is a sequence. `kByToken` may be false if `by_token()` is, and then
// leaves out the code for slot numbers and for positions of single tokens.
#pragma once

#include "rules/floats.hpp"
#include "rules/pages.hpp"
#include "rules/pairing.hpp"
#include "rules/sequence.hpp"

namespace rapt {

/// Rotates pair i of a head's first `2 * pairs` channels by the angle of a position.
struct Rotary {
  Strided cos;  ///< By row (the position) and column (the pair). Absent without rotation.
  Strided sin;
  Strided starts;    ///< By batch: the position of the first new token. Absent: its slot.
  Strided by_token;  ///< By batch and row, in place of `starts`.
  int positions = 0;
  int pairs = 0;
  bool interleaved = false;     ///< Pair i is channels 2i and 2i + 1, not i and i + pairs.
  bool queries_advance = true;  ///< If not, every query has the first new token's position.

  [[nodiscard]] i64 position_of(BatchIndex batch, int row) const {
    return by_token.integer(by_token.offset(batch, 0, row));
  }

  /// Whether the tables hold the positions of these rows. Threads divide it as `PageTable::covers`.
  [[nodiscard]] bool covers(BatchIndex batch, Range rows, int first = 0, int stride = 1) const {
    bool all = true;
    for (int row = rows.begin + first; by_token.present && row < rows.end; row += stride) {
      const i64 position = position_of(batch, row);
      all &= 0 <= position && position < positions;
    }
    return all;
  }
};

/// The rows that an append reads and writes for one sequence.
struct AppendSpan {
  BatchIndex batch;
  Range keys;        ///< Rows of the new k and v.
  Range queries;     ///< Rows of q.
  Range slots;       ///< Rows of the cache, or with slot numbers, of the whole pool.
  int position = 0;  ///< Of the first new token, in the rotary tables.
  bool fits = false;

  [[nodiscard]] constexpr int tokens() const { return max(keys.size(), queries.size()); }
};

/// A tensor that is read, and the one it goes to.
struct Transfer {
  Strided from;
  Strided to;
  Strided descale;  ///< By batch and head. Stored values are divided by it.
  int heads = 0;
  int dim = 0;
};

/// `kWidth` neighbouring channels, which one instruction moves.
template <Scalar kType, int kWidth>
struct alignas(min(16, bytes_of(kType) * kWidth)) Channels {
  FloatBits<kType> elements[kWidth];
};

/// A validated call of `append_kv`.
struct Append {
  /// The width of a vector when every tensor's rows are contiguous, aligned multiples of it.
  static constexpr int kWide = 8;

  int sequences = 0;
  int capacity = 0;  ///< Of one sequence, or with slot numbers, of the pool.
  int width = 1;     ///< Of a vector: 1 or `kWide`.
  Transfer k;        ///< Its two types are those of v, and its first is that of q.
  Transfer v;        ///< Has no heads if there are no values.
  Transfer q;        ///< Has no heads if there are no queries to rotate.
  SideLayout keys;
  SideLayout queries;
  Strided lengths;      ///< By batch: the rows that the cache holds.
  Strided new_lengths;  ///< Optional, and of the same type.
  Strided slots;        ///< By batch, in place of the lengths and the table of pages.
  PageTable pages;
  Rotary rotary;

  [[nodiscard]] constexpr bool by_token() const { return slots.present || rotary.by_token.present; }

  [[nodiscard]] constexpr int pieces_per_token() const {
    return (k.heads * k.dim + v.heads * v.dim + q.heads * q.dim) / width;
  }

  /// Whether a sequence only pads a paged batch to the size of a CUDA graph: it has no page, and
  /// its new tokens would bring its length to 0. Nothing is appended to it.
  [[nodiscard]] bool is_filler(BatchIndex batch, i64 length, int count) const {
    return length < 0 && length == -count && pages.table.present && capacity > 0 &&
           pages.entry(batch, 0) < 0;
  }

  /// Checks all but what `covers` does. A span that does not fit is empty.
  template <bool kByToken = true>
  [[nodiscard]] AppendSpan span(int sequence) const {
    const BatchIndex batch{0, sequence};
    if (kByToken && slots.present) {
      const i64 slot = slots.integer(slots.offset(batch));
      if (slot >= capacity) return {.batch = batch};
      const int first = slot < 0 ? 0 : static_cast<int>(slot);
      const int count = slot < 0 ? 0 : 1;
      return {batch, {0, count}, {0, queries.rows}, {first, first + count}, 0, true};
    }
    i64 length = lengths.integer(lengths.offset(batch));
    OwnedRows new_keys = keys.claim(batch, 0, true);
    if (is_filler(batch, length, new_keys.used.size())) {
      length = 0;
      new_keys.used = {};
    }
    const OwnedRows new_queries = queries.claim(batch, 0, true);
    const int count = new_keys.used.size();
    bool fits = !new_keys.bad && !new_queries.bad && 0 <= length && length <= capacity - count;
    i64 position = 0;
    if (rotary.cos.present && !(kByToken && rotary.by_token.present)) {
      const Strided& starts = rotary.starts;
      position = starts.present ? starts.integer(starts.offset(batch)) : length;
      const int turned = min(new_queries.used.size(), rotary.queries_advance ? kMaxRows : 1);
      fits &= 0 <= position && position <= rotary.positions - max(count, turned);
    }
    if (!fits) return {.batch = batch};
    const int first = static_cast<int>(length);
    return {
        batch, new_keys.used, new_queries.used, {first, first + count}, static_cast<int>(position),
        true};
  }

  /// Checks the pages, and the positions of single tokens, divided as in `PageTable::covers`.
  template <bool kByToken = true>
  [[nodiscard]] bool covers(const AppendSpan& span, int first = 0, int stride = 1) const {
    return pages.covers(span.batch, span.slots, first, stride) &&
           (!kByToken || (rotary.covers(span.batch, span.keys, first, stride) &&
                          rotary.covers(span.batch, span.queries, first, stride)));
  }

  /// The length of a bad sequence becomes -1, so that attention takes it as bad too.
  void write_length(const AppendSpan& span, bool good) const {
    if (!new_lengths.present) return;
    const int length = good ? span.slots.end : -1;
    if (new_lengths.type == Scalar::int64) {
      *new_lengths.at<i64>(new_lengths.offset(span.batch)) = length;
    } else {
      *new_lengths.at<int>(new_lengths.offset(span.batch)) = length;
    }
  }

  /// Writes one token of a good span: vectors `first`, `first + stride` and so on. The template
  /// arguments are `k.from.type`, `k.to.type` and `width`.
  template <Scalar kType, Scalar kCacheType, int kWidth, bool kByToken = true>
  void write_token(const AppendSpan& span, int token, int first = 0, int stride = 1) const {
    const BatchIndex batch = span.batch;
    const int k_end = k.heads * k.dim / kWidth;
    const int v_end = k_end + v.heads * v.dim / kWidth;
    const int q_end = v_end + q.heads * q.dim / kWidth;
    const auto position_of = [&](int row, int otherwise) {
      return kByToken && rotary.by_token.present ? static_cast<int>(rotary.position_of(batch, row))
                                                 : otherwise;
    };
    int vector = first;
    if (token < span.keys.size()) {
      const int slot = span.slots.begin + token;
      const int row = span.keys.begin + token;
      const auto place = [&](const Strided& cache) {
        return kByToken && slots.present
                   ? cache.offset({0, slot / pages.page_size}, 0, slot % pages.page_size)
                   : pages.offset(cache, batch, 0, slot);
      };
      const Row key{batch, row, place(k.to), position_of(row, span.position + token), true};
      const Row value{batch, row, place(v.to), 0, false};
      for (; vector < k_end; vector += stride) write<kType, kCacheType, kWidth>(k, key, vector);
      for (; vector < v_end; vector += stride) {
        write<kType, kCacheType, kWidth>(v, value, vector - k_end);
      }
    } else if (vector < v_end) {
      vector += round_up(v_end - vector, stride);
    }
    if (token >= span.queries.size()) return;
    const int row = span.queries.begin + token;
    const int position = position_of(row, span.position + (rotary.queries_advance ? token : 0));
    const Row query{batch, row, q.to.offset(batch, 0, row), position, true};
    for (; vector < q_end; vector += stride) write<kType, kType, kWidth>(q, query, vector - v_end);
  }

 private:
  struct Row {
    BatchIndex batch;
    int from = 0;
    i64 to = 0;  ///< The offset of its first head.
    int position = 0;
    bool rotates = false;
  };

  template <Scalar kFrom, Scalar kTo, int kWidth>
  void write(const Transfer& transfer, const Row& row, u32 vector) const {
    const int column = divmod(vector, transfer.dim / kWidth) * kWidth;
    const int head = static_cast<int>(vector);
    const auto read = [&](int at) {
      const i64 offset = transfer.from.offset(row.batch, head, row.from, at);
      return *reinterpret_cast<const Channels<kFrom, kWidth>*>(
          transfer.from.at<FloatBits<kFrom>>(offset));
    };
    auto& target = *reinterpret_cast<Channels<kTo, kWidth>*>(
        transfer.to.at<FloatBits<kTo>>(row.to + transfer.to.offset({}, head, 0, column)));
    const bool rotates = row.rotates && column < 2 * rotary.pairs;
    const Channels<kFrom, kWidth> own = read(column);
    if constexpr (kFrom == kTo) {
      if (!rotates) {
        target = own;
        return;
      }
    }

    float values[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = to_float<kFrom>(own.elements[i]);
    if (rotates) {
      const PairedChannel first = paired(column, rotary.pairs, rotary.interleaved);
      const Channels<kFrom, kWidth> other = read(first.partner & -kWidth);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const int pair = first.pair + (rotary.interleaved ? i / 2 : i);
        const bool second = first.second || (rotary.interleaved && i % 2 != 0);
        const float partner = to_float<kFrom>(rotary.interleaved ? other.elements[(i ^ 1) % kWidth]
                                                                 : other.elements[i]);
        const float cos = float_at(rotary.cos, rotary.cos.offset({}, 0, row.position, pair));
        const float sin = float_at(rotary.sin, rotary.sin.offset({}, 0, row.position, pair));
        values[i] = rotated(values[i], partner, cos, sin, second);
      }
    }
    const float descale = kFrom == kTo ? 1.0F : descale_at(transfer.descale, row.batch, head);
    Channels<kTo, kWidth> result;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) result.elements[i] = from_float<kTo>(values[i] / descale);
    target = result;
  }
};

}  // namespace rapt
