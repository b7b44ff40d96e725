// The work of a bias-gradient kernel, apart from its two GEMMs.
//
// The gradient of a bias is dS, summed over every score that reads the same element. The main
// backward kernel would need an atomic add for each score to do that. A kernel of its own instead
// gives each tile of the bias to one CTA. That recomputes dS for each sequence and head that reads
// the tile (its sharers), and sums it in registers: no atomics, no temporary of the scores' size,
// and the same bits every time. Where the atomics are faster, Hopper's main kernel does use them:
// see hopper/backward/bias_adder.cuh.
//
// The gradient of a captured tensor is the same sum, with the score program's derivative as a
// factor on each term. Its "bias" has one element for each sequence and head. Work tiles share out
// that element's tiles of scores, each taking every `row_tiles`th row of tiles and every
// `column_tiles`th column, and each warp leaves one partial sum. A lookup's gradient, unless the
// main kernel sums it, is divided in the same way, and its terms go to lookup_gradient.cuh.
#pragma once

#include "cuda/kernels/tiles/lookup_gradient.cuh"
#include "cuda/kernels/tiles/score_gradient.cuh"
#include "cuda/kernels/tiles/store.cuh"
#include "cuda/kernels/tiles/tile_iterator.cuh"

namespace rapt::cuda {

/// One tile of scores that adds to a work tile.
struct BiasIteration {
  Sequence sequence;
  int head;
  int query;
  int key;
  u32 flags;  ///< `TileFlags`. 0 ends the work tile.
};

/// Adds a warp's fragment of dS, times the scores' derivative by `kVariable`, to its sums.
template <ScoreOptions kOptions, int kVariable, int kCount>
class BiasAccumulator {
 public:
  /// Turns q . k into scores. The fragment starts at `row` and `column` of the iteration's tile.
  template <class Rules>
  RAPT_INLINE BiasAccumulator(const Rules& rules, float (&scores)[kCount], const BiasTile& tile,
                              const BiasIteration& at, int row, int column) {
    if constexpr (kVariable >= kByLookup)
      corner_ = {at.sequence.index, at.head, at.query + row, at.key + column};
#pragma unroll
    for (float& factor : factors_) factor = 1;
    rules.template apply<kVariable>(scores, tile, [&](int i, float by, int slot) {
      factors_[i] *= by;
      slots_[i] = slot;
    });
  }

  /// Adds to `sums` from register `kFirst` on. A captured tensor's terms all go to register 0, and
  /// a lookup's to its table, by way of the warp's shared `memory`.
  template <int kFirst, class Rules, int kSums>
  RAPT_INLINE void add(const QueryPair& queries, const Rules& rules, float (&scores)[kCount],
                       float (&dp)[kCount], const BiasGradientParams& params, u32 memory,
                       float (&sums)[kSums]) const {
    queries.exponentials(scores, params.scores.scale_log2);
    queries.subtract_delta(rules, dp);
    // A custom function's derivative may be NaN at a masked score.
    const auto factor = [&](int i) { return Rules::kCustom && scores[i] == 0 ? 0 : factors_[i]; };
    if constexpr (kVariable >= kByLookup) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        dp[i] = queries.exists(half_of(i)) ? scores[i] * dp[i] * factor(i) : 0;
      const LookupGradient<kOptions, 2 * kCount, false, kVariable - kByLookup> gradient(
          params.scores, params.lookups.of[kVariable - kByLookup], corner_);
      return gradient.template add<false>(dp, slots_, [&] { return memory; });
    }
    float of_row[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kVariable != kByBias) {
        of_row[half_of(i)] = fmaf(scores[i] * dp[i], factor(i), of_row[half_of(i)]);
      } else if (queries.exists(half_of(i))) {
        sums[kFirst + i] = fmaf(scores[i], dp[i] * factor(i), sums[kFirst + i]);
      }
    }
    if constexpr (kVariable != kByBias) {
      sums[0] += (queries.exists(0) ? of_row[0] : 0) + (queries.exists(1) ? of_row[1] : 0);
    }
  }

 private:
  float factors_[kCount];
  int slots_[kCount];
  FragmentCorner corner_;
};

/// One tile of one matrix of the bias, and one chunk of its sharers. Where the bias broadcasts over
/// queries or keys, it covers all of them.
template <int kQueries, int kKeys, int kVariable>
class BiasWorkTile {
 public:
  RAPT_INLINE BiasWorkTile(const BiasGradientWork& work, u32 index) : work_(work) {
    column_tile_ = divmod(index, work.column_tiles);
    row_tile_ = divmod(index, work.row_tiles);
    chunk_ = divmod(index, work.chunks);
    head_ = divmod(index, work.bias.heads);
    batch_.inner = divmod(index, work.bias.inner);
    batch_.outer = index;
  }

  [[nodiscard]] RAPT_INLINE BatchIndex batch() const { return batch_; }
  [[nodiscard]] RAPT_INLINE int head() const { return head_; }
  [[nodiscard]] RAPT_INLINE int row() const { return row_tile_ * kQueries; }
  [[nodiscard]] RAPT_INLINE int column() const { return column_tile_ * kKeys; }

  /// Calls `visit(iteration)` for each tile with something visible.
  template <ScoreOptions kOptions, class Visit>
  RAPT_INLINE void for_each_iteration(const ScoreParams& params, Visit visit) const {
    const auto sharers = static_cast<u32>(work_.sharing.matrices());
    const u32 each = ceil_div(sharers, work_.chunks);
#pragma unroll 1
    for (u32 sharer = chunk_ * each; sharer < min((chunk_ + 1) * each, sharers); ++sharer) {
      BiasIteration at = first_iteration(sharer);
      if (ptx::any(at.sequence.q_rows > work_.most_queries)) continue;
      if constexpr (kCaptured) {
        for_own_share<kOptions>(params, at, visit);
      } else {
        for_own_tile<kOptions>(params, at, visit);
      }
    }
  }

  /// Writes the sums of the `warp`th 16 rows. If the bias has one row, each warp leaves a partial.
  template <Scalar kType, class Staging>
  RAPT_INLINE void write(float (&sums)[kKeys / 2], int warp, Staging staging) const {
    if constexpr (kVariable >= kByLookup) return;
    if constexpr (kCaptured) return write_partial_sum(sums[0], warp);
    const Shape& shape = work_.bias;
    const int first_row = shape.rows == 1 ? 0 : row() + warp * kWarpRows;
    if (work_.whole_lines) {
      const Range columns = tile_range(column_tile_, kKeys).intersect({0, shape.columns});
      const bool partial = work_.chunks > 1;
      auto rows = RowSpan::of(work_.target, partial ? sizeof(float) : bytes_of(kType), batch_,
                              head_, 0, shape.rows, first_row, columns);
      if (!partial) return store_fragment<kType>(rows, staging, sums, 1);
      rows.data += chunk_ * work_.part_stride * sizeof(float);
      return store_fragment<Scalar::float32>(rows, staging, sums, 1);
    }

    if (shape.columns == 1) fold_columns(sums);
    if (shape.rows == 1) fold_rows(sums);
    const int part = shape.rows == 1 ? chunk_ * (kQueries / kWarpRows) + warp : chunk_;
    const int own_row = first_row + lane_row();
    const int own_column = column() + lane_column();
    const Strided& target = work_.target;
    const i64 first = part * work_.part_stride + target.offset(batch_, head_, own_row, own_column);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (own_row + 8 * half_of(i) < shape.rows && own_column + column_of(i) < shape.columns) {
        store_float(target, first + 8 * half_of(i) * target.row + column_of(i) * target.column,
                    sums[i]);
      }
    }
    __syncwarp();
  }

 private:
  static constexpr bool kCaptured = kVariable != kByBias;

  template <ScoreOptions kOptions, class Visit>
  RAPT_INLINE void for_own_tile(const ScoreParams& params, BiasIteration& at, Visit& visit) const {
    const Range down = work_.bias.rows == 1 ? Range{0, ceil_div(at.sequence.q_rows, kQueries)}
                                            : tile_range(row_tile_, 1);
#pragma unroll 1
    for (int row_tile = down.begin; row_tile < down.end; ++row_tile) {
      const Range rows = tile_range(row_tile, kQueries);
      const Range across = work_.bias.columns == 1 ? at.sequence.keys_of_any(rows).tiles(kKeys)
                                                   : tile_range(column_tile_, 1);
#pragma unroll 1
      for (int column_tile = across.begin; column_tile < across.end; ++column_tile) {
        const Range keys = tile_range(column_tile, kKeys);
        at.query = rows.begin;
        at.key = keys.begin;
        at.flags = tile_source<kOptions>(params).classify(at.sequence, at.head, rows, keys);
        if (ptx::any(at.flags != 0)) visit(at);
      }
    }
  }

  template <ScoreOptions kOptions, class Visit>
  RAPT_INLINE void for_own_share(const ScoreParams& params, BiasIteration& at, Visit& visit) const {
#pragma unroll 1
    for (int row = row_tile_; row < ceil_div(at.sequence.q_rows, kQueries);
         row += work_.row_tiles) {
      const WorkTile queries{at.sequence, at.head, row};
      TileIterator<KeyTiles<kOptions, kQueries, kKeys>> tiles(params, queries);
#pragma unroll 1
      for (Iteration next = tiles.next(); ptx::any(next.flags != 0); next = tiles.next()) {
        at.query = row * kQueries;
        at.key = next.tile * kKeys;
        at.flags = next.flags;
        if (ptx::any(next.tile % work_.column_tiles == column_tile_)) visit(at);
      }
    }
  }

  RAPT_INLINE void write_partial_sum(float sum, int warp) const {
    const float total = sum_down_column(sum_across_row(sum));
    const int part =
        (row_tile_ * work_.column_tiles + column_tile_) * (kQueries / kWarpRows) + warp;
    const Strided& target = work_.target;
    if (ptx::lane() == 0) {
      *target.at<float>(part * work_.part_stride + target.offset(batch_, head_)) = total;
    }
    __syncwarp();
  }

  [[nodiscard]] RAPT_INLINE BiasIteration first_iteration(u32 sharer) const {
    BiasIteration at{.sequence = work_.shape, .head = head_ + divmod(sharer, work_.sharing.heads)};
    Sequence& sequence = at.sequence;
    sequence.batch.inner = batch_.inner + divmod(sharer, work_.sharing.inner);
    sequence.batch.outer = batch_.outer + sharer;
    sequence.index = sequence.batch.outer * work_.inner + sequence.batch.inner;
    if (work_.sequences != nullptr) sequence = work_.sequences[sequence.index];
    return at;
  }

  /// Leaves each row's sum in its column 0.
  static RAPT_INLINE void fold_columns(float (&sums)[kKeys / 2]) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (column_of(i) != 0) sums[2 * half_of(i)] += sums[i];
    }
    sums[0] = sum_across_row(sums[0]);
    sums[2] = sum_across_row(sums[2]);
  }

  /// Leaves each column's sum in its row 0.
  static RAPT_INLINE void fold_rows(float (&sums)[kKeys / 2]) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (half_of(i) == 0) sums[i] = sum_down_column(sums[i] + sums[i + 2]);
    }
  }

  const BiasGradientWork& work_;
  BatchIndex batch_;
  int head_;
  int row_tile_;
  int column_tile_;
  u32 chunk_;
};

}  // namespace rapt::cuda
