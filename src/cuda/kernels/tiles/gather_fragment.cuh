// Loads a fragment from a table, where each element's offset is a term of its row plus a term of
// its column. A load takes L1 a cycle for each of the fragment's rows. So if the columns turn out
// to be adjacent in memory, two share a load.
#pragma once

#include "cuda/kernels/tiles/fragment.cuh"

namespace rapt::cuda {

/// Calls `take(i, element)` for the registers from `kFirst` to `kEnd`. A lane has the terms of its
/// two `rows`, and those of every 32nd of the `columns` from its own number on, each as `narrow`.
template <int kFirst, int kEnd, class T, class Term, class Take>
RAPT_INLINE void gather_fragment(const T* table, const Term* rows, const Term* columns, int lane,
                                 Take take) {
  struct alignas(2 * sizeof(T)) Pair {
    T of[2];
  };

  constexpr int kFirstColumn = 2 * kFirst;
  const int first = ptx::uniform(columns[kFirstColumn / ptx::kWarpThreads].narrow);
  bool are_pairs = true;
#pragma unroll
  for (int column = kFirstColumn; column < 2 * kEnd; column += ptx::kWarpThreads) {
    are_pairs &= column + lane >= 2 * kEnd ||
                 columns[column / ptx::kWarpThreads].narrow - first == column - kFirstColumn + lane;
  }
  const Pair* pairs[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    pairs[half] = reinterpret_cast<const Pair*>(table + rows[half].narrow + first);
    are_pairs &= reinterpret_cast<u64>(pairs[half]) % sizeof(Pair) == 0;
  }

  Pair elements[(kEnd - kFirst) / 2];
  if (!ptx::any(!are_pairs)) {
#pragma unroll
    for (int i = kFirst; i < kEnd; i += 2)
      elements[(i - kFirst) / 2] = (pairs[half_of(i)] + lane % 4)[column_of(i - kFirst) / 2];
  } else {
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i) {
      if (half_of(i) == 1) continue;
      const int column = ptx::shfl(columns[column_of(i) / ptx::kWarpThreads].narrow,
                                   column_of(i) % ptx::kWarpThreads + lane_column(lane));
      elements[(i - kFirst) / 2].of[i % 2] = table[rows[0].narrow + column];
      elements[(i - kFirst) / 2 + 1].of[i % 2] = table[rows[1].narrow + column];
    }
  }
#pragma unroll
  for (int i = kFirst; i < kEnd; ++i) take(i, elements[(i - kFirst) / 2].of[i % 2]);
}

}  // namespace rapt::cuda
