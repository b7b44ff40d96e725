// The products for a handful of queries, as in decoding.
//
// A lane for each query would leave most lanes idle, so these run along the head instead. They are
// bound by memory, and read K and V where they lie, once, each while the other is fetched.
#pragma once

#include "cpu/kernels/packing.hpp"
#include "cpu/kernels/prefetcher.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The rows that the next product reads. One is fetched for each row of the product at hand.
class RowsAhead {
 public:
  RowsAhead() : starts_({}, 0) {}
  explicit RowsAhead(const Rows& rows)
      : starts_(rows),
        count_(rows.tensor.column == 1 ? rows.count() : 0),
        bytes_(rows.columns * bytes_of(rows.tensor.type)) {}

  [[gnu::always_inline]] void fetch(int row) const {
    if (row < count_) prefetch(std::bit_cast<std::uintptr_t>(starts_.at<char>(row)), bytes_);
  }

 private:
  RowStarts starts_;
  int count_ = 0;
  int bytes_ = 0;
};

/// Rows of whole, contiguous vectors.
struct DenseRows {
  RowStarts starts;
  Scalar type;
  int count;
  int columns;
  float scale = 1;  ///< What the elements have to be multiplied by.

  /// `rows` go through `staging` if they cannot be read in place.
  [[gnu::noinline]] DenseRows(const Rows& rows, Matrix staging)
      : starts(rows),
        type(rows.tensor.type),
        count(rows.count()),
        columns(round_up(rows.columns, kLanes)) {
    const bool fp8 = type == Scalar::float8_e4m3;
    if (rows.tensor.column != 1 || rows.columns % (fp8 ? 2 * kLanes : kLanes) != 0) {
      widen_rows(rows, staging);
      type = Scalar::float32;
    } else if (fp8) {
      // Rows at half the pitch stay in the first-level cache.
      staging.pitch = pitch_of(columns / 2);
      to_halves(staging);
      type = Scalar::float16;
      scale = kFloat8OverHalf;
    } else {
      return;
    }
    starts = {staging, count};
  }

  /// Calls `function.operator()<kQueries, T>()` with the least of 1, 2 and 4 that holds `queries`.
  template <class Function>
  void with_types(int queries, Function function) const {
    static_assert(kFewQueries == 4);
    with_element(type, [&]<class T> {
      if (queries == 1) return function.template operator()<1, T>();
      if (queries == 2) return function.template operator()<2, T>();
      return function.template operator()<4, T>();
    });
  }

 private:
  void to_halves(Matrix to) const {
    const int width = columns;
    for (int row = 0; row < count; ++row) {
      const Float8* from = starts.at<Float8>(row);
      auto* line = reinterpret_cast<Half*>(to[row]);
      for (int column = 0; column < width; column += 2 * kLanes) {
        to_small_halves(from + column, line + column);
      }
    }
  }
};

template <int kQueries, class T>
[[gnu::noinline]] void dot_rows(const DenseRows& keys, Matrix queries, Matrix scores,
                                const RowsAhead& ahead) {
  constexpr int kKeys = kLanes / kQueries;
  // More rows than this at once may not fit one set of the cache.
  constexpr int kAtOnce = lesser(kKeys, 4);
  const int count = keys.count;
  const int columns = keys.columns;
  for (int first = 0; first < count; first += kKeys) {
    Square sums{};
#pragma GCC unroll 4
    for (int group = 0; group < kKeys; group += kAtOnce) {
      const T* rows[kAtOnce];
      for (int i = 0; i < kAtOnce; ++i) {
        rows[i] = keys.starts.at<T>(lesser(first + group + i, count - 1));
        ahead.fetch(first + group + i);
      }
      for (int column = 0; column < columns; column += kLanes) {
#pragma GCC unroll 4
        for (int i = 0; i < kAtOnce; ++i) {
          const Floats part = load(rows[i] + column);
#pragma GCC unroll 4
          for (int query = 0; query < kQueries; ++query) {
            sums.row[(group + i) * kQueries + query] += part * load(queries[query] + column);
          }
        }
      }
    }
    float dots[kLanes];
    store(dots, sums.row_sums() * keys.scale);
#pragma GCC unroll 16
    for (int i = 0; i < kKeys; ++i) {
      store(scores[first + i], Floats{});
      std::memcpy(scores[first + i], dots + i * kQueries, kQueries * sizeof(float));
    }
  }
}

/// Fills the first vector of a row of `scores` for each key. `queries` has `kFewQueries` rows, of
/// which those past `count` are zero.
[[gnu::noinline]] inline void dot_few(const Rows& keys, Matrix queries, int count, Matrix staging,
                                      Matrix scores, const RowsAhead& ahead) {
  const DenseRows dense(keys, staging);
  dense.with_types(count, [&]<int kQueries, class T> {
    dot_rows<kQueries, T>(dense, queries, scores, ahead);
  });
}

/// Adds `keys`, weighted, to the columns of `out` from `column` on.
template <int kQueries, int kVectors, class T>
void weigh_rows(const DenseRows& values, Range keys, Matrix weights, Matrix out, const RowsAhead& ahead, int column = 0) {
  for (; values.columns - column >= kVectors * kLanes; column += kVectors * kLanes) {
    Floats sums[kQueries][kVectors] = {};
    int key = keys.begin;
    do {
      const T* from = values.starts.at<T>(key) + column;
      if (column == 0) ahead.fetch(key);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Floats part = load(from + v * kLanes);
#pragma GCC unroll 4
        for (int query = 0; query < kQueries; ++query) sums[query][v] += part * weights[key][query];
      }
    } while (++key < keys.end);
    const float scale = values.scale;
#pragma GCC unroll 4
    for (int query = 0; query < kQueries; ++query) {
      float* total = out[query] + column;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        store(total + v * kLanes, load(total + v * kLanes) + sums[query][v] * scale);
      }
    }
  }
  if constexpr (kVectors > 1) {
    if (column < values.columns) {
      weigh_rows<kQueries, kVectors / 2, T>(values, keys, weights, out, ahead, column);
    }
  }
}

/// Adds the weighted values to the first `count` rows of `out`, which has `kFewQueries`.
[[gnu::noinline]] inline void weigh_few(const Rows& values, Matrix weights, int count,
                                        Matrix staging, Matrix out, const RowsAhead& ahead) {
  constexpr int kSums = kLanes == 16 ? 16 : 8;
  constexpr int kKeys = 8;  // These stay in the cache while all columns are visited.
  const DenseRows dense(values, staging);
  for (int key = 0; key < dense.count; key += kKeys) {
    const Range keys{key, lesser(key + kKeys, dense.count)};
    dense.with_types(count, [&]<int kQueries, class T> {
      weigh_rows<kQueries, lesser(kSums / kQueries, 8), T>(dense, keys, weights, out, ahead);
    });
  }
}

/// Packs queries for `dot_few` in the memory of a panel.
inline Matrix pack_few(const Rows& rows, Matrix panel) {
  const Matrix packed{panel.data, pitch_of(rows.columns)};
  clear(packed, kFewQueries);
  widen_rows(rows, packed);
  return packed;
}

}  // namespace rapt::cpu::RAPT_ISA
