// A hash of all that a block mask is built from: its settings, and the memory of its tensors.
//
// It is a sum over chunks of 16 bytes, so threads can share the chunks in any fixed way.
#pragma once

#include "rules/score.hpp"

namespace rapt {

struct Fingerprint {
  static constexpr int kChunkBytes = 16;
  static constexpr int kMaxSpans = 4 + kMaxTables;

  /// A tensor's memory, from its lowest element to its highest. Its chunks are aligned.
  struct Span {
    const u8* data = nullptr;
    i64 bytes = 0;
    i64 end_chunk = 0;  ///< Counting those of the spans before it.

    [[nodiscard]] i64 bytes_before() const {
      return static_cast<i64>(reinterpret_cast<u64>(data) % kChunkBytes);
    }
  };

  u64 of_settings = 0;
  Span spans[kMaxSpans] = {};
  int count = 0;

  /// SplitMix64's step. It is a bijection, so a change to a single word always shows.
  static constexpr u64 mix(u64 x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  constexpr void add_setting(u64 value) { of_settings = mix(of_settings ^ value); }

  void add_span(const u8* data, i64 bytes) {
    Span span{data, bytes};
    span.end_chunk = chunks() + ceil_div(span.bytes_before() + bytes, kChunkBytes);
    spans[count++] = span;
    add_setting(span.bytes_before());
  }

  [[nodiscard]] constexpr i64 chunks() const { return count == 0 ? 0 : spans[count - 1].end_chunk; }

  /// Of the chunks `first`, `first + step`, ... before `end`.
  [[nodiscard]] u64 sum(i64 first, i64 end, i64 step) const {
    u64 total = of_settings;
    int own = 0;
    for (i64 index = first; index < end; index += step) {
      while (index >= spans[own].end_chunk) ++own;
      const Chunk chunk = read(spans[own], index - (own == 0 ? 0 : spans[own - 1].end_chunk));
      total += mix(mix(chunk.low ^ mix(index)) ^ chunk.high);
    }
    return total;
  }

 private:
  struct alignas(kChunkBytes) Chunk {
    u64 low = 0;
    u64 high = 0;
  };

  /// Bytes outside the span count as 0, and are not read.
  static Chunk read(const Span& span, i64 index) {
    const i64 first = index * kChunkBytes - span.bytes_before();
    if (first >= 0 && first + kChunkBytes <= span.bytes)
      return *reinterpret_cast<const Chunk*>(span.data + first);
    const auto word = [&](i64 start) {
      u64 bits = 0;
      for (int i = 0; i < 8; ++i) {
        if (0 <= start + i && start + i < span.bytes) bits |= u64{span.data[start + i]} << 8 * i;
      }
      return bits;
    };
    return {word(first), word(first + 8)};
  }
};

}  // namespace rapt
