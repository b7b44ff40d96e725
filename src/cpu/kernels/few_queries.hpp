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
    if (row >= count_) return;
    const auto start = std::bit_cast<std::uintptr_t>(starts_.at<char>(row));
    prefetch(start);
    prefetch_rest(start, bytes_);
  }

 private:
  RowStarts starts_;
  int count_ = 0;
  int bytes_ = 0;
};

/// Calls `function.operator()<kQueries, T>()` with the least of 1, 2 and 4 that holds `queries`.
template <class Function>
void with_queries(int queries, Scalar type, Function function) {
  static_assert(kFewQueries == 4);
  with_element(type, [&]<class T> {
    if (queries == 1) return function.template operator()<1, T>();
    if (queries == 2) return function.template operator()<2, T>();
    return function.template operator()<4, T>();
  });
}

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
  with_queries(count, dense.type, [&]<int kQueries, class T> {
    dot_rows<kQueries, T>(dense, queries, scores, ahead);
  });
}

/// Adds `keys`, weighted, to the columns of `out` from `column` on.
template <int kQueries, int kVectors, class T>
void weigh_rows(const DenseRows& values, Range keys, Matrix weights, Matrix out,
                const RowsAhead& ahead, int column = 0) {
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
    with_queries(count, dense.type, [&]<int kQueries, class T> {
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
