// The products for a handful of queries, as in decoding.
//
// A lane for each query would leave most lanes idle, so these run along the head instead. They are
// bound by memory, and read K and V where they lie, once, while fetching the rows that come next.
#pragma once

#include <cstdint>

#include "cpu/kernels/packing.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Rows of whole, contiguous vectors.
template <class T>
struct DenseRows {
  const T* data;
  i64 pitch;
  int count;
  int columns;

  /// Also asks for the same place some rows further on. Heads interleave in memory, so the rows of
  /// one are too far apart for the processor's own prefetcher. A prefetch cannot fault.
  [[nodiscard]] Floats load_and_prefetch(const T* from) const {
    constexpr i64 kRowsAhead = 16;
    const auto ahead = std::bit_cast<std::uintptr_t>(from) + kRowsAhead * pitch * sizeof(T);
    __builtin_prefetch(std::bit_cast<const void*>(ahead), 0, 2);
    return load(from);
  }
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
  // More rows than this at once may not fit one set of the cache.
  constexpr int kAtOnce = lesser(kKeys, 4);
  for (int first = 0; first < keys.count; first += kKeys) {
    Square sums{};
#pragma GCC unroll 4
    for (int group = 0; group < kKeys; group += kAtOnce) {
      for (int column = 0; column < keys.columns; column += kLanes) {
#pragma GCC unroll 4
        for (int i = group; i < group + kAtOnce; ++i) {
          const T* key = keys.data + lesser(first + i, keys.count - 1) * keys.pitch;
          const Floats part = keys.load_and_prefetch(key + column);
#pragma GCC unroll 4
          for (int query = 0; query < kQueries; ++query) {
            sums.row[i * kQueries + query] += part * load(queries[query] + column);
          }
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

/// Adds `keys`, weighted, to the columns of `out` from `column` on.
template <int kQueries, int kVectors, class T>
void weigh_rows(DenseRows<T> values, Range keys, Matrix weights, Matrix out, int column = 0) {
  for (; values.columns - column >= kVectors * kLanes; column += kVectors * kLanes) {
    Floats sums[kQueries][kVectors] = {};
    int key = keys.begin;
    do {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const T* from = values.data + key * values.pitch + column + v * kLanes;
        const bool starts_line = v * kLanes * sizeof(T) % (kLine * sizeof(float)) == 0;
        const Floats part = starts_line ? values.load_and_prefetch(from) : load(from);
#pragma GCC unroll 4
        for (int query = 0; query < kQueries; ++query) sums[query][v] += part * weights[key][query];
      }
    } while (++key < keys.end);
#pragma GCC unroll 4
    for (int query = 0; query < kQueries; ++query) {
      float* total = out[query] + column;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        store(total + v * kLanes, load(total + v * kLanes) + sums[query][v]);
      }
    }
  }
  if constexpr (kVectors > 1) {
    if (column < values.columns) {
      weigh_rows<kQueries, kVectors / 2>(values, keys, weights, out, column);
    }
  }
}

/// Multiplies the `count` rows of `out` by `rescale`, and adds the weighted values. `out` has
/// `kFewQueries` rows.
inline void weigh_few(const Rows& values, Matrix weights, int count, const float* rescale,
                      Matrix staging, Matrix out) {
  for (int query = 0; query < count; ++query) {
    for (int column = 0; column < values.columns; column += kLanes) {
      store(out[query] + column, load(out[query] + column) * rescale[query]);
    }
  }
  with_dense_rows(values, count, staging, [&]<int kQueries>(auto dense) {
    constexpr int kSums = kLanes == 16 ? 16 : 8;
    constexpr int kKeys = 8;  // These stay in the cache while all their columns are visited.
    for (int key = 0; key < dense.count; key += kKeys) {
      const Range keys{key, lesser(key + kKeys, dense.count)};
      weigh_rows<kQueries, lesser(kSums / kQueries, 8)>(dense, keys, weights, out);
    }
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
