// Turns a thread's slice of one head.
//
// Each channel needs its angle and its partner. With interleaved pairs, and with halves that are a
// whole number of a row's thread strides apart, the partner is in the thread's own registers.
// Otherwise it is read again, from the cache: in vectors if the layout allows, else by elements.
#pragma once

#include "cuda/kernels/rows/mainloop.cuh"
#include "cuda/kernels/rows/rotary_config.hpp"

namespace rapt::cuda {

inline constexpr RotaryFeatures kRotary = kConfig.rotary;
inline constexpr int kTurningVectors = kRotary.turning_vectors;
inline constexpr bool kWholeVectors = kRotary.partners != PartnerSource::elements;
inline constexpr bool kHoldsPartners = kRotary.partners == PartnerSource::registers;
/// If not 0, a vector's partners are in the thread's vector that is this far away.
inline constexpr int kPairVectors =
    kHoldsPartners && !kRotary.interleaved ? kTurningVectors / 2 : 0;

/// Scattered elements of a row in memory. If `kInChunks`, those for each vector are adjacent, and
/// are loaded ahead by `load`. If not, each is loaded when it is used.
template <Scalar kType, bool kInChunks>
class Lookup {
 public:
  Lookup() = default;
  RAPT_INLINE Lookup(const RowTensor& tensor, i64 offset)
      : row_(static_cast<const u8*>(tensor.data) + offset * kBytes), stride_(tensor.column) {}

  /// `kCount` elements from `column` on, which is a multiple of it.
  template <int kCount>
  RAPT_INLINE void load(int vector, int column) {
    if constexpr (kInChunks) {
      constexpr int kWords = kCount * kBytes / 4;
      constexpr int kChunkWords = min(kWords, 4);
      const auto* chunks = reinterpret_cast<const Chunk<kChunkWords>*>(row_ + column * kBytes);
#pragma unroll
      for (int c = 0; c < kWords / kChunkWords; ++c) {
        const Chunk<kChunkWords> chunk = chunks[c];
#pragma unroll
        for (int w = 0; w < kChunkWords; ++w) {
          held_.words[vector][c * kChunkWords + w] = chunk.word[w];
        }
      }
    }
  }

  /// The element at `column`, which `load` has made element `index` of `vector`.
  [[nodiscard]] RAPT_INLINE float at(int vector, int index, int column) const {
    if constexpr (kInChunks) {
      return held_.at(vector, index);
    } else if constexpr (kType == Scalar::float32) {
      return reinterpret_cast<const float*>(row_)[column * stride_];
    } else {
      return ptx::unpack<kType>(reinterpret_cast<const u16*>(row_)[column * stride_], 0);
    }
  }

 private:
  static constexpr int kBytes = bytes_of(kType);

  const u8* row_ = nullptr;
  i64 stride_ = 0;
  RowFragment<kType> held_;
};

/// The angles at a thread's channels.
class Rotation {
 public:
  RAPT_INLINE Rotation(const RotaryParams& params, const RowSlice& slice)
      : slice_(slice), sign_(params.tables.sign) {
    const RotaryTables& tables = params.tables;
    if (slice.width == 0) return;
    const TokenPlace place =
        tables.place_of(static_cast<u64>(slice.row) / static_cast<u64>(tables.heads));
    if (!tables.holds(place.position)) {
      bad_ = true;
      if (slice.first <= 0) *params.status = 1;
      return;
    }
    pairs_ = tables.pairs;
    cos_ = Table(tables.cos, tables.cos.offset(place.sequence, place.position));
    sin_ = Table(tables.sin, tables.sin.offset(place.sequence, place.position));
    constexpr int kAngles = kRotary.interleaved ? kVectorColumns / 2 : kVectorColumns;
#pragma unroll
    for (int v = 0; v < (kPairVectors > 0 ? kPairVectors : kVectors); ++v) {
      if (!kRotary.tables_in_chunks || !turns(v, 0)) continue;
      cos_.load<kAngles>(v, channel(v, 0).pair);
      sin_.load<kAngles>(v, channel(v, 0).pair);
    }
  }

  /// `factor`, or NaN if the token's position is outside the tables.
  [[nodiscard]] RAPT_INLINE float unless_bad(float factor) const { return bad_ ? kNan : factor; }

  /// False throughout a row that is bad, or past the last.
  [[nodiscard]] RAPT_INLINE bool turns(int v, int e) const {
    if (v >= kTurningVectors) return false;
    if (kPairVectors > 0) return pairs_ > 0;
    const int column = slice_.start(v) + (kWholeVectors ? 0 : e);
    return static_cast<u32>(column) < static_cast<u32>(2 * pairs_);
  }

  /// Of an element that turns.
  [[nodiscard]] RAPT_INLINE PairedChannel channel(int v, int e) const {
    return paired(slice_.start(v) + e, pairs_, kRotary.interleaved);
  }

  /// `partner()` is called only if it is safe to read.
  template <class Partner>
  [[nodiscard]] RAPT_INLINE float turned(int v, int e, float own, Partner partner) const {
    // With all it needs in registers, a row that is bad or absent may turn as well.
    constexpr bool kKnown = kPairVectors > 0 && kRotary.tables_in_chunks;
    if (kKnown ? v >= kTurningVectors : !turns(v, e)) return own;
    bool second = channel(v, kWholeVectors ? 0 : e).second;
    if (kHoldsPartners) second = kRotary.interleaved ? e % 2 != 0 : v >= kPairVectors;
    const int held = kPairVectors > 0 && second ? v - kPairVectors : v;
    const int index = kRotary.interleaved ? e / 2 : e;
    const int pair = channel(v, e).pair;
    return rotated(own, partner(), cos_.at(held, index, pair), sign_ * sin_.at(held, index, pair),
                   second);
  }

 private:
  using Table = Lookup<kRotary.table_type, kRotary.tables_in_chunks>;

  const RowSlice& slice_;
  float sign_;
  int pairs_ = 0;
  bool bad_ = false;
  Table cos_;
  Table sin_;
};

/// For each of a thread's elements of a tensor, the other element of its pair.
template <Scalar kType, bool kElementwise>
class Partners {
 public:
  /// The row starts at element `offset` of `tensor`.
  RAPT_INLINE Partners(const Rotation& rotation, const RowTensor& tensor, i64 offset)
      : rotation_(rotation), memory_(tensor, offset) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (!kInChunks || !rotation.turns(v, 0)) continue;
      memory_.template load<kVectorColumns>(v, rotation.channel(v, 0).partner);
    }
  }

  /// `own` has the thread's own elements.
  [[nodiscard]] RAPT_INLINE float at(const RowFragment<kType>& own, int v, int e) const {
    if (!kHoldsPartners) return memory_.at(v, e, rotation_.channel(v, e).partner);
    if (kRotary.interleaved) return own.at(v, e ^ 1);
    return own.at(v < kPairVectors ? v + kPairVectors : v - kPairVectors, e);
  }

 private:
  static constexpr bool kInChunks = kRotary.partners == PartnerSource::vectors && !kElementwise;

  const Rotation& rotation_;
  Lookup<kType, kInChunks> memory_;
};

}  // namespace rapt::cuda
