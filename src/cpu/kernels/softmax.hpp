// Online softmax on tiles of scores, with a lane for each query.
#pragma once

#include "cpu/kernels/scores.hpp"

namespace rapt::cpu::RAPT_ISA {

/// What to subtract from scores: a fully masked row must not turn minus infinity into NaN.
inline Floats finite_or_zero(Floats maximum) { return maximum == -kInfinity ? Floats{} : maximum; }

/// The greatest of the first `keys` rows, in the vector at `lane`.
inline Floats column_maximum(Matrix tile, int keys, int lane) {
  constexpr int kChains = 4;
  Floats top[kChains];
  for (int i = 0; i < kChains; ++i) top[i] = load(tile[max(keys - 1 - i, 0)] + lane);
  for (int key = 0; key + kChains < keys; key += kChains) {
    for (int i = 0; i < kChains; ++i) top[i] = lanewise_max(top[i], load(tile[key + i] + lane));
  }
  return lanewise_max(lanewise_max(top[0], top[1]), lanewise_max(top[2], top[3]));
}

/// Lazy rescaling, as in FlashAttention-4: a probability loses no precision by being somewhat over
/// 1, so a row maximum moves only when this tile exceeds it by 3 in base 2. Rescales the row sums,
/// and returns whether any maximum moved; `factors` then has the rescale of every query.
[[gnu::noinline]] inline bool update_maximum(Matrix tile, TileShape shape, float to_log2,
                                             RowStats stats, float* factors) {
  constexpr float kThreshold = 3;
  Floats any{};
  for (int lane = 0; lane < shape.lanes; lane += kLanes) {
    const Floats before = load(stats.maximum + lane);
    const Floats top = column_maximum(tile, shape.keys, lane);
    const auto moves = (top - before) * to_log2 > kThreshold;
    const Floats factor = moves ? exp2((before - top) * to_log2) : splat(1);
    any = moves ? splat(1) : any;
    store(stats.maximum + lane, moves ? top : before);
    store(stats.max_score + lane, lanewise_max(top, load(stats.max_score + lane)));
    store(factors + lane, factor);
    store(stats.sum + lane, load(stats.sum + lane) * factor);
    store(stats.rounded_sum + lane, load(stats.rounded_sum + lane) * factor);
  }
  return sum_of_lanes(any) != 0;
}

/// The unnormalised probabilities of `kInterleave` keys from `key` on. Subtracting before scaling
/// makes that of the maximum exactly 1, however large the scores are.
template <Precision kPrecision>
[[gnu::always_inline]] inline void probs_of(Matrix tile, int key, int lane, Floats maximum,
                                            float to_log2, Floats (&probs)[kInterleave]) {
  interleave<kInterleave>(
      [&](int i) { probs[i] = (load(tile[key + i] + lane) - maximum) * to_log2; });
  exp2_each<kPrecision>(probs);
}

/// Turns a tile of scores into P for `TileGemms::add_over_keys`, as floats or in pairs, and adds to
/// the row sums. Those that dropout drops count in the sums, and are then made 0. Unless `queue` is
/// `nullptr`, it gets a step for every 8 keys of a vector, and the prefetcher one for every 16.
template <bool kPairs, class Bits, class Queue>
[[gnu::noinline, gnu::flatten]] void exponentiate(Matrix tile, TileShape shape, float to_log2,
                                                  RowStats stats, const Bits& kept,
                                                  Prefetcher& prefetcher, Queue queue) {
  constexpr Precision kPrecision = kPairs ? Precision::bfloat16 : Precision::float32;
  const Floats ones = floats_of(Words{} + 0x3f803f80U);
  for (int lane = 0; lane < shape.lanes; lane += kLanes) {
    if (kPairs && std::is_null_pointer_v<Queue>) prefetcher.step();
    for (int key = shape.keys; key % kInterleave != 0; ++key) {
      store(tile[key] + lane, splat(-kInfinity));
    }
    const Floats maximum = finite_or_zero(load(stats.maximum + lane));
    Floats exact{};
    Floats rounded{};
    for (int key = 0; key < shape.keys; key += kInterleave) {
      Floats probs[kInterleave];
      probs_of<kPrecision>(tile, key, lane, maximum, to_log2, probs);
      interleave<kInterleave / 2>([&](int pair) {
        const int first = key + 2 * pair;
        const Floats low = probs[2 * pair];
        const Floats high = probs[2 * pair + 1];
        exact += low + high;
        if constexpr (kPairs) {
          const Floats paired = pair_rounded_quickly(low, high);  // `exact` keeps a NaN.
          rounded = add_pair_products(rounded, paired, ones);
          Words bits = bits_of(paired);
          bits = kept.unset(first, lane) ? bits & 0xffff0000U : bits;
          bits = kept.unset(first + 1, lane) ? bits & 0xffffU : bits;
          store(tile[(key >> 1) + pair] + lane, floats_of(bits));
        } else {
          store(tile[first] + lane, kept.unset(first, lane) ? Floats{} : low);
          store(tile[first + 1] + lane, kept.unset(first + 1, lane) ? Floats{} : high);
        }
      });
      if constexpr (!std::is_null_pointer_v<Queue>) {
        if (key % 8 == 0) queue->step();
        if (key % 16 == 4) prefetcher.step();
      }
    }
    store(stats.sum + lane, load(stats.sum + lane) + exact);
    if (kPairs) store(stats.rounded_sum + lane, load(stats.rounded_sum + lane) + rounded);
  }
}

/// Multiplies what `exponentiate` left by a power of two.
[[gnu::noinline, gnu::cold]] inline void scale_probs(Matrix tile, TileShape shape, bool pairs,
                                                     float scale) {
  for (int row = 0; row < (pairs ? ceil_div(shape.keys, 2) : shape.keys); ++row) {
    for (int lane = 0; lane < shape.lanes; lane += kLanes) {
      const Floats probs = load(tile[row] + lane);
      const Words high = bits_of(floats_of(bits_of(probs) & 0xffff0000U) * scale) & 0xffff0000U;
      const Words low = bits_of(floats_of(bits_of(probs) << 16) * scale) >> 16;
      store(tile[row] + lane, pairs ? floats_of(high | low) : probs * scale);
    }
  }
}

/// Split-KV's combine step: adds `other` to `total`. Both are results of the same queries.
inline void combine(const Partial& total, const Partial& other, int lanes, int columns,
                    float scale) {
  for (int lane = 0; lane < lanes; lane += kLanes) {
    const Floats first = load(total.stats.maximum + lane);
    const Floats second = load(other.stats.maximum + lane);
    const Floats maximum = finite_or_zero(lanewise_max(first, second));
    const Floats keep = exp2((first - maximum) * (scale * kLog2E));
    const Floats take = exp2((second - maximum) * (scale * kLog2E));
    store(total.stats.maximum + lane, lanewise_max(first, second));
    store(total.stats.max_score + lane,
          lanewise_max(load(total.stats.max_score + lane), load(other.stats.max_score + lane)));
    for (const auto member : {&RowStats::sum, &RowStats::rounded_sum}) {
      float* to = total.stats.*member + lane;
      store(to, load(to) * keep + load(other.stats.*member + lane) * take);
    }
    for (int row = lane; row < min(lane + kLanes, lanes); ++row) {
      for (int column = 0; column < columns; column += kLanes) {
        float* to = total.out[row] + column;
        store(to, load(to) * keep[row - lane] + load(other.out[row] + column) * take[row - lane]);
      }
    }
  }
}

}  // namespace rapt::cpu::RAPT_ISA
