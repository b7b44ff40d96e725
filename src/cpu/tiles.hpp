// How attention is divided into tiles, and the scratch matrices that hold them.
//
// A tile of scores is held transposed: a row for each key, and a vector lane for each query.
// Softmax then needs no reduction across lanes, and neither forward GEMM transposes K or V.
#pragma once

#include "core/problem.hpp"
#include "cpu/isa.hpp"

namespace rapt::cpu {

/// Queries in a tile, and keys in one. It is also the tile size of the block mask.
inline constexpr int kTile = MaskBits::kEntrySide;
/// The most query tiles in a block. They stay in cache, and share each packed tile of K and V.
inline constexpr int kMaxBlockTiles = 16;
/// With at most this many queries for a key head, the GEMMs are those of few_queries.hpp.
inline constexpr int kFewQueries = 4;

/// Queries that share a key head: lane `h * rows.size() + r` is row r of head h.
struct QueryTile {
  Range heads;
  Range rows;

  [[nodiscard]] constexpr int lanes() const { return heads.size() * rows.size(); }
};

/// The query tiles of one key head of one sequence. Under GQA a short sequence packs several query
/// heads into a tile, like FlashAttention-3's PackGQA. Heads count fastest, so neighbouring tiles
/// see the same keys. Nothing else in the batch affects the tiling, or therefore the results.
class Tiling {
 public:
  constexpr Tiling(int q_rows, int group)
      : q_rows_(q_rows),
        group_(group),
        heads_each_(max(kTile / max(q_rows, 1), 1)),
        head_tiles_(ceil_div(group, heads_each_)) {}

  [[nodiscard]] constexpr i64 count() const {
    return static_cast<i64>(ceil_div(q_rows_, kTile)) * head_tiles_;
  }
  [[nodiscard]] constexpr i64 queries() const { return static_cast<i64>(q_rows_) * group_; }
  [[nodiscard]] constexpr bool few() const { return queries() <= kFewQueries; }

  [[nodiscard]] constexpr QueryTile tile(int kv_head, i64 index) const {
    const int head = kv_head * group_ + static_cast<int>(index % head_tiles_) * heads_each_;
    const int row = static_cast<int>(index / head_tiles_) * kTile;
    return {{head, min(head + heads_each_, (kv_head + 1) * group_)},
            {row, min(row + kTile, q_rows_)}};
  }

  /// The rows that `count` tiles from `first` on span.
  [[nodiscard]] constexpr Range rows_of(i64 first, int count) const {
    if (count == 0) return {};
    return {tile(0, first).rows.begin, tile(0, first + count - 1).rows.end};
  }

 private:
  int q_rows_;
  int group_;
  int heads_each_;
  int head_tiles_;
};

/// An estimate for one head of a sequence, in scores. Even one query or key costs about as much as
/// a vector of them.
constexpr double cost_of(const Sequence& sequence) {
  return (sequence.q_rows + double{kLine}) * (sequence.k_rows + kLine);
}

struct Place {
  BatchIndex batch;
  int head = 0;
};

/// Where a mask or a bias has its matrix number `matrix`.
constexpr Place place_of(const Shape& shape, i64 matrix) {
  const i64 sequence = matrix / shape.heads;
  return {{static_cast<int>(sequence / shape.inner), static_cast<int>(sequence % shape.inner)},
          static_cast<int>(matrix % shape.heads)};
}

/// A row-major matrix of 32-bit words: floats, or pairs of bfloat16.
struct Matrix {
  float* data = nullptr;
  i64 pitch = 0;

  constexpr float* operator[](i64 row) const { return data + row * pitch; }
  [[nodiscard]] constexpr Matrix from_row(i64 row) const { return {(*this)[row], pitch}; }
  [[nodiscard]] constexpr Matrix from_column(int column) const { return {data + column, pitch}; }
};

/// An odd number of cache lines, so that a column spreads over all sets of the cache.
constexpr int pitch_of(int columns) { return (ceil_div(columns, kLine) | 1) * kLine; }

/// Hands out scratch memory in order. Without any, it only counts.
class Arena {
 public:
  explicit constexpr Arena(float* memory = nullptr) : memory_(memory) {}

  constexpr float* floats(i64 count) {
    float* start = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += round_up(count, kLine);
    return start;
  }
  constexpr Matrix rows(i64 count, int columns) {
    return {floats(count * pitch_of(columns)), pitch_of(columns)};
  }
  /// A panel is a matrix with a lane for each query of a tile.
  constexpr Matrix panel(int count) { return rows(round_up(count, kLine), kTile); }
  /// Room for a tile of rows of `columns` floats, or for their transpose.
  constexpr float* rows_or_panel(int columns) {
    return floats(max(kTile * pitch_of(columns), round_up(columns, 2 * kLine) * pitch_of(kTile)));
  }

  [[nodiscard]] constexpr i64 used() const { return used_; }

 private:
  float* memory_;
  i64 used_ = 0;
};

/// The floats that `Buffers(arena, arguments...)` takes.
template <class Buffers, class... Arguments>
i64 floats_for(const Arguments&... arguments) {
  Arena arena;
  [[maybe_unused]] const Buffers buffers(arena, arguments...);
  return arena.used();
}

}  // namespace rapt::cpu
