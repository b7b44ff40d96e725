// The GEMMs for up to four queries of a key head, as in decoding.
//
// A lane for each query would leave most lanes idle, so these vectorise along the head dimension.
// They are bound by memory: they read K and V in place, once, and prefetch each during the other.
#pragma once

#include "cpu/kernels/block_rows.hpp"
#include "cpu/kernels/packing.hpp"

namespace rapt::cpu::RAPT_ISA::few {

/// A tile of keys or values, for each key head of a block.
class HeadRows {
 public:
  /// `rows` are those of the first head.
  HeadRows(const Rows& rows, int heads) : rows_(rows), heads_(heads) {}

  [[nodiscard]] int count() const { return rows_.count(); }
  [[nodiscard]] int heads() const { return heads_; }
  [[nodiscard]] DenseRows of_head(int head, Matrix staging) const {
    return {rows_, starts_, head, staging};
  }

  /// Asks for `count` more rows, going through the heads of one key before the next key.
  [[gnu::always_inline]] void fetch(int count) {
    int row = next_row_;
    int head = next_head_;
    for (; count > 0 && row < rows_to_fetch_; --count) {
      const auto start = std::bit_cast<std::uintptr_t>(starts_.at<char>(row)) + head * head_pitch_;
      prefetch(start);
      prefetch_rest(start, row_bytes_);
      if (++head == heads_) {
        head = 0;
        ++row;
      }
    }
    next_row_ = row;
    next_head_ = head;
  }

 private:
  Rows rows_;
  int heads_;
  RowStarts starts_{rows_};
  i64 head_pitch_ = rows_.tensor.head * bytes_of(rows_.tensor.type);
  int row_bytes_ = rows_.columns * bytes_of(rows_.tensor.type);
  int rows_to_fetch_ = rows_.tensor.column == 1 ? rows_.count() : 0;
  int next_row_ = 0;
  int next_head_ = 0;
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
                                HeadRows& ahead) {
  constexpr int kKeys = kLanes / kQueries;
  // More rows than this at once may not fit one set of the cache.
  constexpr int kAtOnce = min(kKeys, 4);
  const int count = keys.count;
  const int columns = keys.columns;
  for (int first = 0; first < count; first += kKeys) {
    Square sums{};
#pragma GCC unroll 4
    for (int group = 0; group < kKeys; group += kAtOnce) {
      ahead.fetch(kAtOnce);
      const T* rows[kAtOnce];
      for (int i = 0; i < kAtOnce; ++i) {
        rows[i] = keys.starts.at<T>(min(first + group + i, count - 1));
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
      std::memcpy(scores[first + i], dots + i * kQueries, kQueries * sizeof(float));
    }
  }
}

/// Adds P V over `keys` to `count` rows of `out`, from `column` on.
template <int kQueries, int kVectors, class T>
void add_value_rows(const DenseRows& values, Range keys, Matrix probs, int count, Matrix out,
                    HeadRows& ahead, int column = 0) {
  for (; values.columns - column >= kVectors * kLanes; column += kVectors * kLanes) {
    Floats sums[kQueries][kVectors] = {};
    int key = keys.begin;
    do {
      const T* from = values.starts.at<T>(key) + column;
      if (column == 0) ahead.fetch(1);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Floats part = load(from + v * kLanes);
#pragma GCC unroll 4
        for (int query = 0; query < kQueries; ++query) sums[query][v] += part * probs[key][query];
      }
    } while (++key < keys.end);
    const float scale = values.scale;
#pragma GCC unroll 4
    for (int query = 0; query < kQueries; ++query) {
      if (kQueries == 4 && query == count) break;
      float* total = out[query] + column;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        store(total + v * kLanes, load(total + v * kLanes) + sums[query][v] * scale);
      }
    }
  }
  if constexpr (kVectors > 1) {
    if (column < values.columns) {
      add_value_rows<kQueries, kVectors / 2, T>(values, keys, probs, count, out, ahead, column);
    }
  }
}

/// Packs queries into the memory of a panel. `dot` takes three as four, so a row of zeros follows.
inline Matrix pack(const Rows& rows, Matrix panel) {
  const Matrix packed{panel.data, pitch_of(rows.columns)};
  widen_rows(rows, packed);
  clear(packed.from_row(rows.count()), 1);
  return packed;
}

/// S^T = K Q^T for each key head of a block. It prefetches `ahead` meanwhile.
[[gnu::noinline]] inline void dot(const BlockRows& block, const HeadRows& keys, Matrix queries,
                                  Matrix scores, Matrix staging, HeadRows& ahead) {
  const int each = block.queries_each();
  for (int lane = 0; lane < keys.heads() * each; lane += kLanes) {
    for (int key = 0; key < keys.count(); ++key) store(scores[key] + lane, Floats{});
  }
  for (int head = 0; head < keys.heads(); ++head) {
    DenseRows dense = keys.of_head(head, staging);
    dense.scale *= block.descale(0, head) * block.descale(1, head);
    with_queries(each, dense.type, [&]<int kQueries, class T> {
      dot_rows<kQueries, T>(dense, queries.from_row(head * each), scores.from_column(head * each),
                            ahead);
    });
  }
}

/// O += P V, likewise.
[[gnu::noinline]] inline void add_values(const BlockRows& block, const HeadRows& values,
                                         Matrix probs, Matrix out, Matrix staging,
                                         HeadRows& ahead) {
  constexpr int kSums = kLanes == 16 ? 16 : 8;
  constexpr int kKeys = 8;  // These stay in the cache while all their columns are visited.
  const int each = block.queries_each();
  for (int head = 0; head < values.heads(); ++head) {
    DenseRows dense = values.of_head(head, staging);
    dense.scale *= block.descale(2, head);
    with_queries(each, dense.type, [&]<int kQueries, class T> {
      for (int key = 0; key < dense.count; key += kKeys) {
        add_value_rows<kQueries, min(kSums / kQueries, 8), T>(
            dense, {key, min(key + kKeys, dense.count)}, probs.from_column(head * each), each,
            out.from_row(head * each), ahead);
      }
    });
  }
}

}  // namespace rapt::cpu::RAPT_ISA::few
