// The products for a handful of queries, as in decoding.
//
// A lane for each query would leave most lanes idle, so these run along the head instead. They are
// bound by memory, and read K and V where they lie, once, while fetching the rows that come next.
#pragma once

#include "cpu/kernels/packing.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Rows of whole, contiguous vectors.
template <class T>
struct DenseRows {
  const T* data;
  i64 pitch;
  int count;
  int columns;
};

/// Calls `function.operator()<kQueries>(dense)` with the least of 1, 2 and 4 that holds `queries`.
/// `rows` are of one head; they go through `staging` if they cannot be read in place.
template <class Function>
void with_dense_rows(const Rows& rows, int queries, Matrix staging, Function function) {
  static_assert(kFewQueries == 4);
  Strided tensor = rows.tensor;
  i64 first = rows.offsets[0];
  if (tensor.column != 1 || rows.columns % kLanes != 0) {
    widen_rows(rows, staging);
    tensor = {.data = staging.data, .row = staging.pitch, .type = Scalar::float32};
    first = 0;
  }
  with_element(tensor.type, [&]<class T> {
    const DenseRows<T> dense{tensor.at<T>(first), tensor.row, rows.count,
                             round_up(rows.columns, kLanes)};
    if (queries == 1) return function.template operator()<1>(dense);
    if (queries == 2) return function.template operator()<2>(dense);
    return function.template operator()<4>(dense);
  });
}

template <int kQueries, class T>
[[gnu::noinline]] void dot_rows(DenseRows<T> keys, Matrix queries, Matrix scores) {
  constexpr int kKeys = kLanes / kQueries;
  for (int first = 0; first < keys.count; first += kKeys) {
    const T* key[kKeys];
#pragma GCC unroll 16
    for (int i = 0; i < kKeys; ++i)
      key[i] = keys.data + lesser(first + i, keys.count - 1) * keys.pitch;
    Square sums{};
    for (int column = 0; column < keys.columns; column += kLanes) {
#pragma GCC unroll 16
      for (int i = 0; i < kKeys; ++i) {
        const Floats part = load(key[i] + column);
#pragma GCC unroll 4
        for (int query = 0; query < kQueries; ++query) {
          sums.row[i * kQueries + query] += part * load(queries[query] + column);
        }
      }
    }
    float dots[kLanes];
    store(dots, sums.row_sums());
#pragma GCC unroll 16
    for (int i = 0; i < kKeys; ++i) {
      store(scores[first + i], Floats{});
      std::memcpy(scores[first + i], dots + i * kQueries, kQueries * sizeof(float));
    }
  }
}

/// Fills the first vector of a row of `scores` for each key. `queries` has `kFewQueries` rows, of
/// which those past `count` are zero.
inline void dot_few(const Rows& keys, Matrix queries, int count, Matrix staging, Matrix scores) {
  with_dense_rows(keys, count, staging,
                  [&]<int kQueries>(auto dense) { dot_rows<kQueries>(dense, queries, scores); });
}

template <int kQueries, int kVectors, class T>
[[gnu::noinline]] void weigh_rows(DenseRows<T> values, Matrix weights, const float* rescale,
                                  Matrix out, int column = 0) {
  for (; values.columns - column >= kVectors * kLanes; column += kVectors * kLanes) {
    Floats sums[kQueries][kVectors] = {};
    for (int key = 0; key < values.count; ++key) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Floats part = load(values.data + key * values.pitch + column + v * kLanes);
#pragma GCC unroll 4
        for (int query = 0; query < kQueries; ++query) sums[query][v] += part * weights[key][query];
      }
    }
#pragma GCC unroll 4
    for (int query = 0; query < kQueries; ++query) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        float* total = out[query] + column + v * kLanes;
        store(total, load(total) * rescale[query] + sums[query][v]);
      }
    }
  }
  if constexpr (kVectors > 1) {
    if (column < values.columns) {
      weigh_rows<kQueries, kVectors / 2>(values, weights, rescale, out, column);
    }
  }
}

/// Multiplies each of the `kFewQueries` rows of `out` by its `rescale`, and adds the weighted
/// values.
inline void weigh_few(const Rows& values, Matrix weights, int count, const float* rescale,
                      Matrix staging, Matrix out) {
  with_dense_rows(values, count, staging, [&]<int kQueries>(auto dense) {
    constexpr int kSums = kLanes == 16 ? 16 : 8;
    weigh_rows<kQueries, lesser(kSums / kQueries, 8)>(dense, weights, rescale, out);
  });
}

/// Packs queries for `dot_few` in the memory of a panel.
inline Matrix pack_few(const Rows& rows, Matrix panel) {
  const Matrix packed{panel.data, pitch_of(rows.columns)};
  clear(packed, kFewQueries);
  widen_rows(rows, packed);
  return packed;
}

}  // namespace rapt::cpu::RAPT_ISA
