// Online softmax on tiles of scores, with a lane for each query.
#pragma once

#include "cpu/kernels/multiplier.hpp"

namespace rapt::cpu::RAPT_ISA {

/// What to subtract from scores: a row that has seen no key must not make NaN of minus infinity.
inline Floats finite_or_zero(Floats maximum) { return maximum == -kInfinity ? Floats{} : maximum; }

/// The greatest of the first `keys` rows, in the vector at `lane`.
inline Floats column_maximum(Matrix tile, int keys, int lane) {
  constexpr int kChains = 4;
  Floats top[kChains];
  for (int i = 0; i < kChains; ++i) top[i] = load(tile[greater(keys - 1 - i, 0)] + lane);
  for (int key = 0; key + kChains < keys; key += kChains) {
    for (int i = 0; i < kChains; ++i) top[i] = max(top[i], load(tile[key + i] + lane));
  }
  return max(max(top[0], top[1]), max(top[2], top[3]));
}

/// Raises the maximum of each query that this tile far exceeds, and shrinks its sums to match.
/// Returns whether there was one; `shrink` then has the factor for every query.
///
/// A weight loses no precision by being somewhat over 1, so after its first tile a query seldom
/// moves.
[[gnu::noinline]] inline bool raise_maximum(Matrix tile, TileShape shape, float to_log2, Sums sums,
                                            float* shrink) {
  constexpr float kGreatestExponent = 3;
  Floats any{};
  for (int lane = 0; lane < shape.lanes; lane += kLanes) {
    const Floats before = load(sums.maximum + lane);
    const Floats top = column_maximum(tile, shape.keys, lane);
    const auto moves = (top - before) * to_log2 > kGreatestExponent;
    const Floats factor = moves ? exp2((before - top) * to_log2) : splat(1);
    any = moves ? splat(1) : any;
    store(sums.maximum + lane, moves ? top : before);
    store(shrink + lane, factor);
    store(sums.exact + lane, load(sums.exact + lane) * factor);
    store(sums.rounded + lane, load(sums.rounded + lane) * factor);
  }
  return sum_of_lanes(any) != 0;
}

/// Turns a tile of scores into weights, and adds them to `sums`. Subtracting first makes the weight
/// of the maximum exactly 1, however large the scores are.
[[gnu::noinline]] inline void exponentiate(Matrix tile, TileShape shape, float to_log2, Sums sums) {
  for (int lane = 0; lane < shape.lanes; lane += kLanes) {
    const Floats maximum = finite_or_zero(load(sums.maximum + lane));
    Floats sum{};
#pragma GCC unroll 4
    for (int key = 0; key < shape.keys; ++key) {
      const Floats weight = exp2((load(tile[key] + lane) - maximum) * to_log2);
      store(tile[key] + lane, weight);
      sum += weight;
    }
    store(sums.exact + lane, load(sums.exact + lane) + sum);
  }
}

/// The same, leaving the weights as `Multiplier::pair_keys` would.
[[gnu::noinline]] inline void exponentiate_to_pairs(Matrix tile, TileShape shape, float to_log2,
                                                    Sums sums, Prefetcher& prefetcher) {
  const Floats ones = floats_of(Words{} + 0x3f803f80U);
  for (int lane = 0; lane < shape.lanes; lane += kLanes) {
    if (shape.keys % 2 != 0) store(tile[shape.keys] + lane, splat(-kInfinity));
    const Floats maximum = finite_or_zero(load(sums.maximum + lane));
    const auto weight = [&](int key) {
      return exp2<Precision::bfloat16>((load(tile[key] + lane) - maximum) * to_log2);
    };
    Floats exact{};
    Floats rounded{};
    prefetcher.step();
#pragma GCC unroll 2
    for (int key = 0; key < shape.keys; key += 2) {
      const Floats low = weight(key);
      const Floats high = weight(key + 1);
      const Floats paired = pair_rounded(low, high);
      store(tile[key / 2] + lane, paired);
      exact += low + high;
      rounded = add_pair_products(rounded, paired, ones);
    }
    store(sums.exact + lane, load(sums.exact + lane) + exact);
    store(sums.rounded + lane, load(sums.rounded + lane) + rounded);
  }
}

/// Adds `other` to `total`. Both are results of the same queries.
inline void merge(const Partial& total, const Partial& other, int lanes, int columns, float unit) {
  for (int lane = 0; lane < lanes; lane += kLanes) {
    const Floats first = load(total.sums.maximum + lane);
    const Floats second = load(other.sums.maximum + lane);
    const Floats maximum = finite_or_zero(max(first, second));
    const Floats keep = exp2((first - maximum) * (unit * kLog2E));
    const Floats take = exp2((second - maximum) * (unit * kLog2E));
    store(total.sums.maximum + lane, max(first, second));
    for (const auto sum : {&Sums::exact, &Sums::rounded}) {
      float* to = total.sums.*sum + lane;
      store(to, load(to) * keep + load(other.sums.*sum + lane) * take);
    }
    for (int row = lane; row < lesser(lane + kLanes, lanes); ++row) {
      for (int column = 0; column < columns; column += kLanes) {
        float* to = total.out[row] + column;
        store(to, load(to) * keep[row - lane] + load(other.out[row] + column) * take[row - lane]);
      }
    }
  }
}

}  // namespace rapt::cpu::RAPT_ISA
