// Attention's GEMMs on one tile, and the packing of their operands for each `GemmKind`.
//
// They reduce over the head dimension, the keys or the queries. An operand is packed "along" if the
// reduction runs along each row, and "across" if it runs across the rows. The two differ only for
// bfloat16, whose pairs must be neighbours on the reduction axis. AMX cannot transpose its left
// operand, so it computes O^T and dQ^T, with a lane for each query, where the others have a row.
#pragma once

#include "cpu/kernels/amx.hpp"
#include "cpu/kernels/packing.hpp"
#include "cpu/tasks.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The size of a tile of scores. Key j is masked for lane i if j > i + diagonal.
struct TileShape {
  int keys = 0;
  int lanes = 0;
  int diagonal = kTile;
};

class TileGemms {
 public:
  TileGemms(GemmKind kind, Prefetcher& prefetcher, Matrix staging)
      : kind_(kind), prefetcher_(&prefetcher), staging_(staging) {}

  [[nodiscard]] bool pairs() const { return kHasPairs && kind_ != GemmKind::floats; }
  [[nodiscard]] bool amx() const { return kHasPairs && kind_ == GemmKind::amx; }

  /// For AMX: a copy that only queues its GEMMs.
  [[nodiscard]] TileGemms queuing_in(amx::Queue& queue) const {
    TileGemms copy = *this;
    copy.queue_ = &queue;
    return copy;
  }

  /// About how often a GEMM whose result has this many elements calls `Prefetcher::step`.
  [[nodiscard]] int steps_in(int elements) const {
    return elements / (amx() ? 4 * amx::kSide * amx::kSide : kStripRows * kStripVectors * kLanes);
  }

  // Reductions over the head dimension: S^T = K Q^T and dP^T = V dO^T.

  /// Packing returns the `Magnitudes` of pairs if it `kMeasures` them, and otherwise those of
  /// zeros.
  template <bool kMeasures = false>
  Magnitudes pack_along(const Rows& rows, Matrix to) const {
    if (pairs()) return pair_along<kMeasures>(rows, to);
    widen_rows(rows, to);
    return {};
  }

  /// Packs along into `through`, then transposes that into `to`, with a lane for each row.
  [[nodiscard]] Magnitudes pack_panel(const Rows& rows, Matrix through, Matrix to) const {
    const Magnitudes seen = pack_along<true>(rows, through);
    transpose(through, rows.count(), pairs() ? ceil_div(rows.columns, 2) : rows.columns, to);
    return seen;
  }

  void dot(Matrix keys_along, Matrix panel, int columns, TileShape shape, Matrix tile,
           int segment = kMaxRows) const {
    multiply({.a = as_is(keys_along),
              .b = panel,
              .c = tile,
              .rows = shape.keys,
              .columns = shape.lanes,
              .depth = columns,
              .segment = segment,
              .diagonal = shape.diagonal,
              .prefetcher = prefetcher_});
  }

  /// The `dot` of keys and queries. Softmax turns its absolute error into a relative one, which
  /// float32 results show. One running sum of D terms would be off by sqrt(D / 2) roundings of the
  /// total, so for those it is summed in segments. Those of 64 are nearly free, and do for a tile
  /// of a long sequence, whose largest error is among many.
  void dot_for_scores(Matrix keys_along, Matrix panel, const Problem& problem, TileShape shape,
                      Matrix tile, bool is_long = false) const {
    const int segment = is_long ? 64 : 32;
    dot(keys_along, panel, problem.head_dim, shape, tile,
        problem.type == Scalar::float32 ? segment : kMaxRows);
  }

  // Reductions over keys: O += P V and dQ += dS K.

  /// The matrix in `rows_or_panel` memory, for an operand or the result.
  [[nodiscard]] Matrix over_keys(float* memory, int columns) const {
    return {memory, pitch_of(amx() ? kTile : columns)};
  }

  template <bool kMeasures = false>
  Magnitudes pack_over_keys(const Rows& rows, Matrix to) const {
    if (!amx()) return pack_across<kMeasures>(rows, to);
    const Magnitudes seen = pair_across<kMeasures>(rows, staging_);
    transpose(staging_, ceil_div(rows.count(), 2), rows.columns, to);
    return seen;
  }

  /// Packs a tile of floats, in place, as the `tile` of `add_over_keys`.
  void pair_keys(Matrix tile, TileShape shape) const {
    if (!pairs()) return;
    for (int key = 0; key < shape.keys; key += 2) {
      for (int lane = 0; lane < shape.lanes; lane += kLanes) {
        const Floats next = key + 1 < shape.keys ? load(tile[key + 1] + lane) : Floats{};
        store(tile[key / 2] + lane, pair_rounded(load(tile[key] + lane), next));
      }
    }
  }

  void add_over_keys(Matrix tile, Matrix operand, int columns, TileShape shape, Matrix sums,
                     bool started) const {
    Gemm gemm{.a = transposed(tile),
              .b = operand,
              .c = sums,
              .rows = shape.lanes,
              .columns = columns,
              .depth = shape.keys,
              .add = started,
              .key_axis = Gemm::kDepth,
              .query_axis = Gemm::kRows,
              .diagonal = shape.diagonal,
              .prefetcher = prefetcher_};
    if (amx()) {
      pad_rows(tile, ceil_div(shape.keys, 2), amx::kSide);
      gemm.a = as_is(operand);
      gemm.b = tile;
      gemm.rows = columns;
      gemm.columns = shape.lanes;
      gemm.query_axis = Gemm::kColumns;
    }
    multiply(gemm);
  }

  /// Multiplies each query's accumulators by its factor. Most factors are 1.
  [[gnu::noinline]] void rescale(Matrix sums, int lanes, int columns, const float* factors) const {
    for (int lane = 0; lane < lanes; lane += amx() ? kLanes : 1) {
      if (amx()) {
        const Floats factor = load(factors + lane);
        for (int row = 0; row < columns; ++row) {
          store(sums[row] + lane, load(sums[row] + lane) * factor);
        }
      } else if (const float factor = factors[lane]; factor != 1) {
        for (int column = 0; column < columns; column += kLanes) {
          store(sums[lane] + column, load(sums[lane] + column) * factor);
        }
      }
    }
  }

  /// The accumulators with a row for each query, valid until the next call. Zeros if not `started`.
  [[nodiscard]] Matrix query_rows(Matrix sums, int lanes, int columns, bool started) const {
    if (!started) {
      clear(staging_, lanes);
    } else if (amx()) {
      transpose(sums, columns, lanes, staging_);
    } else {
      return sums;
    }
    return staging_;
  }

  // Reductions over queries: dV += P^T dO and dK += dS^T Q.

  template <bool kMeasures = false>
  Magnitudes pack_across(const Rows& rows, Matrix to) const {
    if (!pairs()) return pack_along(rows, to);
    const Magnitudes seen = pair_across<kMeasures>(rows, to);
    if (amx()) pad_rows(to, ceil_div(rows.count(), 2), amx::kSide);
    return seen;
  }

  /// `tile` holds floats, which are rounded into `spare` if need be.
  void add_over_queries(Matrix tile, Matrix spare, Matrix queries_across, int columns,
                        TileShape shape, Matrix sums) const {
    if (pairs()) {
      pair_lanes(tile, shape, spare);
      tile = spare;
    }
    // The GEMM overruns into the sums of other keys, and must add nothing there.
    pad_rows(tile, shape.keys, amx() ? amx::kSide : kMinRows);
    multiply({.a = as_is(tile),
              .b = queries_across,
              .c = sums,
              .rows = shape.keys,
              .columns = columns,
              .depth = shape.lanes,
              .add = true,
              .query_axis = Gemm::kDepth,
              .diagonal = shape.diagonal,
              .prefetcher = prefetcher_});
  }

 private:
  [[gnu::noinline]] void multiply(const Gemm& gemm) const {
    if constexpr (kHasPairs) {
      if (queue_ != nullptr) return queue_->add(gemm);
      if (amx()) return amx::multiply(gemm);
      if (pairs()) return multiply_strips<true>(gemm);
    }
    multiply_strips<false>(gemm);
  }

  /// Zeros from row `rows` up to a multiple of `multiple`, a power of two.
  static void pad_rows(Matrix matrix, int rows, int multiple) {
    if (const int missing = -rows & (multiple - 1)) clear(matrix.from_row(rows), missing);
  }

  static void pair_lanes(Matrix tile, TileShape shape, Matrix to) {
    for (int lane = 0; lane < shape.lanes; lane += 2 * kLanes) {
      const bool both = lane + kLanes < shape.lanes;
      for (int key = 0; key < shape.keys; ++key) {
        const Floats second = both ? load(tile[key] + lane + kLanes) : Floats{};
        store(to[key] + lane / 2, join_rounded(load(tile[key] + lane), second));
      }
    }
  }

  GemmKind kind_;
  Prefetcher* prefetcher_;
  Matrix staging_;
  amx::Queue* queue_ = nullptr;
};

}  // namespace rapt::cpu::RAPT_ISA
