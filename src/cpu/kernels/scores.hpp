// The score rules, applied to a tile of products with a row for each key and a lane for each query.
// Each option is one pass over the tile, which is in the first-level cache, or no pass when off.
#pragma once

#include "cpu/kernels/exponential.hpp"
#include "cpu/kernels/lane_bits.hpp"
#include "cpu/kernels/multiplier.hpp"
#include "rules/floats.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Replaces each vector of a tile with `function(vector, key, lane)`.
template <class Function>
[[gnu::always_inline]] inline void update(Matrix tile, int keys, int lanes, Function function) {
  for (int lane = 0; lane < lanes; lane += kLanes) {
    for (int key = 0; key < keys; ++key) {
      store(tile[key] + lane, function(load(tile[key] + lane), key, lane));
    }
  }
}

/// What the options mean for the queries of one tile.
class TileRules {
 public:
  TileRules() = default;
  [[gnu::noinline, gnu::flatten]] TileRules(const Call& call, const Block& block, QueryTile tile)
      : call_(&call), sequence_(block.sequence), tile_(tile), rule_(call.problem.score) {
    const Problem& problem = call.problem;
    // The products for few queries apply each key head's descale themselves.
    const bool whole_tile =
        problem.has_descale && !Tiling(sequence_->q_rows, problem.group()).few();
    const auto descale = [&](int which) {
      return whole_tile ? descale_at(call.operands.descale[which], sequence_->batch, block.kv_head)
                        : 1;
    };
    const float product_scale = descale(0) * descale(1);
    rule_.scale *= product_scale;
    rule_.scale_over_cap *= product_scale;
    value_scale_ = descale(2) * (problem.dropout ? problem.dropout->keep_scale : 1);
    // When nothing is added to a product, the scale is left to the exponential, which saves a pass.
    const bool plain = rule_.softcap == 0 && !problem.bias[0] && !problem.has_alibi;
    if (plain && rule_.scale > 0x1p-32F && rule_.scale <= 1) unit_ = rule_.scale;
  }

  [[nodiscard]] const Sequence& sequence() const { return *sequence_; }
  [[nodiscard]] QueryTile tile() const { return tile_; }
  [[nodiscard]] int lanes() const { return tile_.lanes(); }
  /// What the tile's entries have to be multiplied by to be scores.
  [[nodiscard]] float unit() const { return unit_; }
  /// What the weighted mean of V has to be multiplied by to be the output.
  [[nodiscard]] float value_scale() const { return value_scale_; }

  [[nodiscard]] TileShape shape(Range keys) const {
    const int diagonal = tile_.rows.begin + sequence_->high - keys.begin;
    const bool cuts = tile_.heads.size() == 1 && diagonal < keys.size() - 1;
    return {keys.size(), lanes(), cuts ? diagonal : kTile};
  }

  /// A tile of keys without the hidden ones at its end, or nothing if all are hidden.
  [[nodiscard]] Range visible(Range keys) const {
    const Range seen = sequence_->keys_of_any(tile_.rows).intersect(keys);
    if (seen.empty()) return {};
    const int flags = mask_flags(keys);
    if ((flags & kAnyVisible) == 0) return {};
    keys.end = seen.end;
    if ((flags & kAnyHidden) != 0) keys.end = min(keys.end, end_of_unmasked(keys));
    return keys;
  }

  /// Turns products into scores, with minus infinity for those that are hidden. Under a softcap,
  /// also fills `slopes` unless it is null. Forward and backward must get the same bits, so there
  /// is one copy of this code.
  [[gnu::noinline]] void score(Matrix tile, Range keys, Matrix slopes = {}) const {
    const Problem& problem = call_->problem;
    const ScoreRule rule = rule_;
    if (rule.softcap != 0) {
      update(tile, keys.size(), lanes(), [=](Floats product, int key, int lane) {
        Floats slope;
        const Floats capped = rule.capped(product, slope, [](Floats x) { return tanh(x); });
        if (slopes.data != nullptr) store(slopes[key] + lane, slope);
        return capped;
      });
    } else if (unit_ != rule.scale && !problem.bias[0]) {
      update(tile, keys.size(), lanes(),
             [=](Floats product, int /*key*/, int /*lane*/) { return product * rule.scale; });
    }
    for (int which = 0; which < 2; ++which) {
      const float factor = which == 0 && rule.softcap == 0 ? rule.scale : 1;
      if (problem.bias[which]) add_bias(tile, factor, keys, call_->operands.bias[which]);
    }
    if (problem.has_alibi) add_alibi(tile, keys);
    if (!sequence_->keys_of_all(tile_.rows).covers(keys)) hide_outside_band(tile, keys);
    if ((mask_flags(keys) & kAnyHidden) != 0) {
      mask_bits(call_->mask, sequence_->batch, tile_, keys)
          .fill_unset(tile, keys.size(), lanes(), -kInfinity);
    }
  }

  /// The scores that dropout keeps.
  [[nodiscard]] LaneBits kept(const DropoutRule& rule, Range keys) const {
    return dropout_bits(rule, *call_->operands.dropout_key, sequence_->index, tile_, keys);
  }

  /// Adds a tile of the scores' gradient to float32 sums in the shape of a bias.
  [[gnu::noinline]] void add_to_dbias(Matrix tile, Range keys, const Strided& sums,
                                      Matrix spare) const {
    const Rows rows = bias_rows(sums, keys);
    transpose(tile, keys.size(), lanes(), spare);
    const RowStarts starts(rows);
    for (int lane = 0; lane < rows.count(); ++lane) {
      auto* total = starts.at<float>(lane);
      for (int key = 0; key < rows.columns; key += kLanes) {
        const Floats part = load(spare[lane] + key);
        const int left = rows.columns - key;
        if (sums.column == 0) {
          *total += sum_of_lanes(part);
        } else {
          store(total + key, 1, left, load(total + key, 1, left) + part);
        }
      }
    }
  }

  /// Adds what a tile of the scores' gradient gives to each query's gradient of its ALiBi slope.
  [[gnu::noinline]] void add_to_dslope(Matrix tile, Range keys, float* sums) const {
    for (int lane = 0; lane < lanes(); lane += kLanes) {
      const Floats first = first_distances(lane, keys);
      Floats sum{};
      for (int key = 0; key < keys.size(); ++key) {
        sum += load(tile[key] + lane) * add_alibi(Floats{}, 1, first, key);
      }
      store(sums + lane, load(sums + lane) + sum);
    }
  }

 private:
  [[nodiscard]] Rows bias_rows(const Strided& bias, Range keys) const {
    return {bias, sequence_->batch, tile_, 0, keys.size(), keys.begin};
  }

  /// For each lane, its row counted from the first of the tile.
  [[nodiscard]] Ints rows_of(int lane) const {
    const Ints lanes = lane_numbers() + lane;
    return tile_.heads.size() == 1 ? lanes : lanes - heads_of(lane) * tile_.rows.size();
  }
  [[nodiscard]] Ints heads_of(int lane) const {
    const Floats middles = __builtin_convertvector(lane_numbers() + lane, Floats) + 0.5F;
    return __builtin_convertvector(middles / static_cast<float>(tile_.rows.size()), Ints);
  }

  [[nodiscard]] int mask_flags(Range keys) const {
    if (!call_->problem.mask) return kAnyVisible;
    const MaskBits& mask = call_->mask;
    int flags = 0;
    for (int head = tile_.heads.begin; head < tile_.heads.end; ++head) {
      flags |= *mask.cell(mask.matrix_of(sequence_->batch, head), tile_.rows.begin / kTile,
                          keys.begin / kTile);
    }
    return flags;
  }

  /// No query is shown any of these keys from the result on.
  [[nodiscard, gnu::noinline]] int end_of_unmasked(Range keys) const {
    const MaskBits mask = call_->mask;
    const Range rows = tile_.rows.tiles(kBlockSide);
    const Range columns = keys.tiles(kBlockSide);
    for (int column = columns.end - 1; column >= columns.begin; --column) {
      u32 any = 0;
      for (int head = tile_.heads.begin; head < tile_.heads.end; ++head) {
        const i64 matrix = mask.matrix_of(sequence_->batch, head);
        for (int row = rows.begin; row < rows.end; ++row) {
          const u32* words = mask.block(matrix, row, column);
          for (int word = 0; word < kBlockWords; ++word) any |= words[word];
        }
      }
      if (any == 0) continue;
      int count = kBlockSide;
      while ((any & (1U << bit_of(0, count - 1) | 1U << bit_of(kBlockWords, count - 1))) == 0)
        --count;
      return column * kBlockSide + count;
    }
    return keys.begin;
  }

  /// Multiplies the tile by `factor` first.
  [[gnu::noinline]] void add_bias(Matrix tile, float factor, Range keys,
                                  const Strided& bias) const {
    constexpr int kPitch = pitch_of(kTile);
    alignas(Floats) float memory[kTile * kPitch];
    Rows rows = bias_rows(bias, keys);
    if ((bias.row == 0 || tile_.rows.size() == 1) && (bias.head == 0 || tile_.heads.size() == 1)) {
      rows.tile = {{tile_.heads.begin, tile_.heads.begin + 1},
                   {tile_.rows.begin, tile_.rows.begin + 1}};
      widen_rows(rows, {memory, kPitch});
      update(tile, keys.size(), lanes(),
             [&](Floats product, int key, int /*lane*/) { return product * factor + memory[key]; });
      return;
    }
    const DenseRows dense(rows, RowStarts(rows), 0, {memory, kPitch});
    const int last = dense.count - 1;
    const int columns = dense.columns;
    with_element(dense.type, [&]<class T> {
      for (int lane = 0; lane <= last; lane += kLanes) {
        for (int key = 0; key < columns; key += kLanes) {
          Square square;
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) {
            square.row[i] = load(dense.starts.at<T>(min(lane + i, last)) + key);
          }
          square.transpose();
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) {
            store(tile[key + i] + lane, load(tile[key + i] + lane) * factor + square.row[i]);
          }
        }
      }
    });
  }

  /// For each lane, its query's position minus that of the first key.
  [[nodiscard]] Floats first_distances(int lane, Range keys) const {
    const auto corner = static_cast<float>(sequence_->offset + tile_.rows.begin - keys.begin);
    return __builtin_convertvector(rows_of(lane), Floats) + corner;
  }

  static Floats add_alibi(Floats scores, float slope, Floats first_distances, int key) {
    return with_alibi(scores, slope, first_distances - static_cast<float>(key),
                      [](Floats x) { return abs(x); });
  }

  [[gnu::noinline]] void add_alibi(Matrix tile, Range keys) const {
    const Strided& slopes = call_->operands.alibi_slopes;
    for (int head = 0; head < tile_.heads.size(); ++head) {
      const float slope =
          element_of(slopes, slopes.offset(sequence_->batch, tile_.heads.begin + head));
      const int rows = tile_.rows.size();
      for (int lane = head * rows / kLanes * kLanes; lane < (head + 1) * rows; lane += kLanes) {
        const auto of_head = heads_of(lane) == head;
        const Floats first = first_distances(lane, keys);
        for (int key = 0; key < keys.size(); ++key) {
          const Floats before = load(tile[key] + lane);
          store(tile[key] + lane, of_head ? add_alibi(before, slope, first, key) : before);
        }
      }
    }
  }

  [[gnu::noinline]] void hide_outside_band(Matrix tile, Range keys) const {
    const int corner = tile_.rows.begin - keys.begin;
    for (int lane = 0; lane < lanes(); lane += kLanes) {
      const Ints first = rows_of(lane) + (corner + sequence_->low);
      const Ints last = rows_of(lane) + (corner + sequence_->high);
      for (int key = 0; key < keys.size(); ++key) {
        const Floats score = key < first ? splat(-kInfinity) : load(tile[key] + lane);
        store(tile[key] + lane, key > last ? splat(-kInfinity) : score);
      }
    }
  }

  const Call* call_ = nullptr;
  const Sequence* sequence_ = nullptr;
  QueryTile tile_;
  ScoreRule rule_;
  float unit_ = 1;
  float value_scale_ = 1;
};

template <class Tile>
bool any_sees(const Tile* tiles, int count, Range keys) {
  for (int index = 0; index < count; ++index) {
    if (!tiles[index].rules.visible(keys).empty()) return true;
  }
  return false;
}

}  // namespace rapt::cpu::RAPT_ISA
