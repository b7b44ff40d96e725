// The three shapes of product in attention, and the operands that each engine wants for them.
//
// An operand is packed "along" when the product sums along its rows, and "across" when it sums over
// them. The two differ only for pairs of bfloat16, which must be neighbours on the summed axis.
// AMX cannot read its left operand transposed, so its sums over keys have a lane for each query
// where the others have a row.
#pragma once

#include "cpu/kernels/amx.hpp"
#include "cpu/kernels/packing.hpp"
#include "cpu/tasks.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The size of a tile of scores. Key j is hidden from lane i if j > i + diagonal.
struct TileShape {
  int keys = 0;
  int lanes = 0;
  int diagonal = kTile;
};

/// Holds this thread's matrix unit for as long as it lives, if the engine needs it.
class EngineScope {
 public:
  explicit EngineScope(Engine engine) : amx_(kHasPairs && engine == Engine::amx) {
    if (amx_) amx::configure();
  }
  ~EngineScope() {
    if (amx_) amx::release();
  }
  EngineScope(const EngineScope&) = delete;
  EngineScope& operator=(const EngineScope&) = delete;

 private:
  bool amx_;
};

class Multiplier {
 public:
  Multiplier(Engine engine, Prefetcher& prefetcher, Matrix staging)
      : engine_(engine), prefetcher_(&prefetcher), staging_(staging) {}

  [[nodiscard]] bool pairs() const { return kHasPairs && engine_ != Engine::floats; }
  [[nodiscard]] bool amx() const { return kHasPairs && engine_ == Engine::amx; }

  /// For AMX: a copy that only queues its products.
  [[nodiscard]] Multiplier queuing_in(amx::Background& background) const {
    Multiplier copy = *this;
    copy.background_ = &background;
    return copy;
  }

  /// About how many steps the prefetcher gets from a product whose result has this many elements.
  [[nodiscard]] int steps_in(int elements) const {
    return elements / (amx() ? 4 * amx::kSide * amx::kSide : kStripRows * kStripVectors * kLanes);
  }

  // Sums along the head: scores^T = K q^T.

  void pack_along(const Rows& rows, Matrix to) const {
    if (pairs()) {
      pair_along(rows, to);
    } else {
      widen_rows(rows, to);
    }
  }

  /// Along, and transposed to a lane for each row. Leaves the rows packed along in `through`.
  void pack_panel(const Rows& rows, Matrix through, Matrix to) const {
    pack_along(rows, through);
    transpose(through, rows.count(), pairs() ? ceil_div(rows.columns, 2) : rows.columns, to);
  }

  void dot(Matrix keys_along, Matrix panel, int columns, TileShape shape, Matrix tile) const {
    multiply({.a = as_is(keys_along),
              .b = panel,
              .c = tile,
              .rows = shape.keys,
              .columns = shape.lanes,
              .depth = columns,
              .diagonal = shape.diagonal,
              .prefetcher = prefetcher_});
  }

  // Sums over keys: out += P V.

  /// The matrix in `rows_or_panel` memory, for an operand or the result.
  [[nodiscard]] Matrix over_keys(float* memory, int columns) const {
    return {memory, pitch_of(amx() ? kTile : columns)};
  }

  void pack_over_keys(const Rows& rows, Matrix to) const {
    if (amx()) {
      pair_across(rows, staging_);
      transpose(staging_, ceil_div(rows.count(), 2), rows.columns, to);
    } else {
      pack_across(rows, to);
    }
  }

  /// Makes a tile of floats, in place, the weights of `add_over_keys`.
  void pair_keys(Matrix tile, TileShape shape) const {
    if (!pairs()) return;
    for (int key = 0; key < shape.keys; key += 2) {
      for (int lane = 0; lane < shape.lanes; lane += kLanes) {
        const Floats next = key + 1 < shape.keys ? load(tile[key + 1] + lane) : Floats{};
        store(tile[key / 2] + lane, pair_rounded(load(tile[key] + lane), next));
      }
    }
  }

  void add_over_keys(Matrix weights, Matrix operand, int columns, TileShape shape, Matrix sums,
                     bool started) const {
    Product product{.a = transposed(weights),
                    .b = operand,
                    .c = sums,
                    .rows = shape.lanes,
                    .columns = columns,
                    .depth = shape.keys,
                    .add = started,
                    .key_axis = Product::kDepth,
                    .query_axis = Product::kRows,
                    .diagonal = shape.diagonal,
                    .prefetcher = prefetcher_};
    if (amx()) {
      pad_rows(weights, ceil_div(shape.keys, 2), amx::kSide);
      product.a = as_is(operand);
      product.b = weights;
      product.rows = columns;
      product.columns = shape.lanes;
      product.query_axis = Product::kColumns;
    }
    multiply(product);
  }

  /// Multiplies each query's sums over keys by its factor. Most factors are 1.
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

  /// Sums over keys with a row for each query, until the next call. Zeros if they never `started`.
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

  // Sums over queries: dv += P^T dout.

  void pack_across(const Rows& rows, Matrix to) const {
    if (pairs()) {
      pair_across(rows, to);
      if (amx()) pad_rows(to, ceil_div(rows.count(), 2), amx::kSide);
    } else {
      widen_rows(rows, to);
    }
  }

  /// `weights` is a tile of floats, which is rounded into `spare` if need be.
  void add_over_queries(Matrix weights, Matrix spare, Matrix queries_across, int columns,
                        TileShape shape, Matrix sums) const {
    if (pairs()) {
      pair_lanes(weights, shape, spare);
      weights = spare;
    }
    // The product overruns into the sums of other keys, and must add nothing there.
    pad_rows(weights, shape.keys, amx() ? amx::kSide : kLeastRows);
    multiply({.a = as_is(weights),
              .b = queries_across,
              .c = sums,
              .rows = shape.keys,
              .columns = columns,
              .depth = shape.lanes,
              .add = true,
              .query_axis = Product::kDepth,
              .diagonal = shape.diagonal,
              .prefetcher = prefetcher_});
  }

 private:
  [[gnu::noinline]] void multiply(const Product& product) const {
    if constexpr (kHasPairs) {
      if (background_ != nullptr) return background_->add(product);
      if (amx()) return amx::multiply(product);
      if (pairs()) return multiply_strips<true>(product);
    }
    multiply_strips<false>(product);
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

  Engine engine_;
  Prefetcher* prefetcher_;
  Matrix staging_;
  amx::Background* background_ = nullptr;
};

}  // namespace rapt::cpu::RAPT_ISA
