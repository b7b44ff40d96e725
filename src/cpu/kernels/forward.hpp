// The forward kernel: online softmax for a block of query tiles, one tile of keys at a time.
//
//   scores^T = K q^T       K is broadcast; q^T is a panel, packed once for the task
//   out^T   += V^T P^T     V is broadcast; out^T is transposed back once, at the end
//
// Each tile of K and V is packed once for the whole block, so memory does not grow with length.
#pragma once

#include <cmath>

#include "cpu/kernels/few_queries.hpp"
#include "cpu/kernels/residual.hpp"
#include "cpu/kernels/scores.hpp"

namespace rapt::cpu::RAPT_ISA {

/// What to subtract from scores: a row that has seen no key must not make NaN of minus infinity.
inline Floats finite_or_zero(Floats maximum) { return maximum == -kInfinity ? Floats{} : maximum; }

/// Turns a tile of scores into weights relative to the new maximum, and brings `sums` up to date.
/// `rescale` receives the factors by which earlier weights shrink.
[[gnu::noinline]] inline void exponentiate(Matrix tile, int keys, int lanes, float unit, Sums sums,
                                           float* rescale) {
  const float to_log2 = unit * kLog2E;
  for (int lane = 0; lane < lanes; lane += kLanes) {
    const Floats before = load(sums.maximum + lane);
    Floats even = before;
    Floats odd = load(tile[keys - 1] + lane);
    for (int key = 0; key + 1 < keys; key += 2) {
      even = max(even, load(tile[key] + lane));
      odd = max(odd, load(tile[key + 1] + lane));
    }
    store(sums.maximum + lane, max(even, odd));
    const Floats maximum = finite_or_zero(max(even, odd));

    // Subtracting first makes the largest weight exactly 1, however large the scores are.
    Floats sum{};
#pragma GCC unroll 4
    for (int key = 0; key < keys; ++key) {
      const Floats weight = exp2((load(tile[key] + lane) - maximum) * to_log2);
      store(tile[key] + lane, weight);
      sum += weight;
    }
    const Floats shrink = exp2((before - maximum) * to_log2);
    store(rescale + lane, shrink);
    store(sums.exact + lane, load(sums.exact + lane) * shrink + sum);
    store(sums.rounded + lane, load(sums.rounded + lane) * shrink);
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

/// One query's softmax, complete.
struct FinishedRow {
  SavedRow saved;
  float lse = 0;

  FinishedRow(float maximum, float sum, float unit, bool wants_lse)
      : saved{sum == 0 ? 0 : maximum, sum == 0 ? 0 : 1 / sum, 0} {
    if (wants_lse) lse = maximum * unit + logf(sum);
  }

  /// In double precision, where the product of the maximum and the unit is exact.
  void add_sink(float sum, float unit, double sink) {
    if (sink == -kInfinity) return;
    const double score = sum == 0 ? -kInfinity : static_cast<double>(saved.maximum) * unit;
    const double top = greater(score, sink);
    const double keys = exp(score - top);
    const double extra = exp(sink - top);
    const double total = keys * sum + extra;
    saved.weight = static_cast<float>(keys / total);
    saved.sink_probability = static_cast<float>(extra / total);
    lse = static_cast<float>(top + log(total));
  }
};

/// Writes `row * factor` to the output, and what rounding takes from it to `residual` if not null.
template <class T>
[[gnu::flatten]] void store_output(float* row, float factor, T* to, i64 stride, int columns,
                                   u8* residual) {
  // A query that sees nothing gives zeros, even beside a NaN in V.
  if (factor == 0) clear({row, round_up(columns, kLanes)}, 1);
  store_row(row, factor, to, stride, columns);
  if constexpr (sizeof(T) == 2) {
    if (residual == nullptr) return;
    for_each_vector(columns, stride, [=](int column, i64 stride, int count) {
      store_residual<T>(residual + column, count, load(row + column) * factor,
                        load(to + column * stride, stride, count));
    });
  }
}

/// Normalises the result of a tile over all its keys, and writes the output, LSE and saved state.
[[gnu::noinline]] inline void finish(const Call& call, const Sequence& sequence, QueryTile tile,
                                     const Partial& result) {
  const Problem& problem = call.problem;
  const Operands& operands = call.operands;
  const float unit = TileRules::unit_of(call);
  const float keep_scale = problem.dropout ? problem.dropout->keep_scale : 1;
  const Rows out = Rows::of_queries(operands.out, sequence, tile, problem.value_dim);
  int lane = 0;
  for (int head = tile.heads.begin; head < tile.heads.end; ++head) {
    const float sink =
        problem.has_sinks ? element_of(operands.sinks, head * operands.sinks.head) : 0;
    for (int row = tile.rows.begin; row < tile.rows.end; ++row, ++lane) {
      const float sum = result.sums.exact[lane];
      FinishedRow finished(result.sums.maximum[lane], sum, unit, operands.lse.present);
      if (problem.has_sinks) finished.add_sink(sum, unit, sink);
      if (operands.lse.present) {
        *operands.lse.at<float>(operands.lse.offset(sequence.batch, head, sequence.q_start + row)) =
            finished.lse;
      }
      u8* residual = nullptr;
      if (operands.saved != nullptr) {
        const i64 index = call.row_index(sequence, head, row);
        call.saved_row(index) = finished.saved;
        if (problem.type != Scalar::float32) residual = call.residual(index);
      }
      // Where the product rounded the weights, dividing by their own sum keeps the output a true
      // mean of V, so that a large mean in V costs no accuracy.
      const float rounded = result.sums.rounded[lane];
      const float factor = finished.saved.weight * keep_scale * (rounded > 0 ? sum / rounded : 1);
      with_element(problem.type, [&]<class T> {
        store_output(result.out[lane], factor, out.at<T>(lane), operands.out.column, out.columns,
                     residual);
      });
    }
  }
}

class ForwardKernel {
 public:
  ForwardKernel(const Call& call, const Region& region, Arena& scratch)
      : call_(call),
        problem_(call.problem),
        region_(region),
        sequence_(*region.sequence),
        tiling_(sequence_.q_rows, problem_.group()),
        packer_(problem_.type == Scalar::bfloat16 && !tiling_.few()),
        count_(static_cast<int>(region.tiles)),
        buffers_(scratch, problem_) {
    for (int index = 0; index < count_; ++index) {
      start(tiles_[index], tiling_.tile(region.kv_head, region.first_tile + index), scratch);
    }
  }

  /// Leaves the result of the one tile in `partial` or, if that is null, writes out every tile.
  void run(const Partial* partial) {
    const Range reach = keys_in_reach(region_, tiles_, count_);
    for (int first = reach.begin; first < reach.end; first += kTile) {
      const Range keys = reach.meet({first, first + kTile});
      bool packed = tiling_.few();
      for (int index = 0; index < count_; ++index) {
        const Range seen = tiles_[index].rules.visible(keys);
        if (seen.empty()) continue;
        if (!std::exchange(packed, true)) {
          packer_.along(k_rows(keys), buffers_.k);
          packer_.across(v_rows(keys), buffers_.v);
        }

        attend(tiles_[index], seen);
      }
    }
    for (int index = 0; index < count_; ++index) {
      const Tile& tile = tiles_[index];
      if (partial != nullptr) {
        copy(result_of(tile), *partial, tile.rules.lanes());
      } else {
        finish(call_, sequence_, tile.rules.tile(), result_of(tile));
      }
    }
  }

 private:
  struct Tile : ForwardTileBuffers {
    TileRules rules;
    bool started = false;  ///< `out` holds something.
  };

  [[nodiscard]] Rows k_rows(Range keys) const {
    return Rows::of_keys(call_.operands.k, sequence_, region_.kv_head, keys, problem_.head_dim);
  }
  [[nodiscard]] Rows v_rows(Range keys) const {
    return Rows::of_keys(call_.operands.v, sequence_, region_.kv_head, keys, problem_.value_dim);
  }

  void start(Tile& tile, QueryTile queries, Arena& scratch) const {
    tile = {{scratch, problem_}, {call_, sequence_, queries}};
    const Rows q = Rows::of_queries(call_.operands.q, sequence_, queries, problem_.head_dim);
    if (tiling_.few()) {
      tile.q = pack_few(q, tile.q);
      tile.out.pitch = pitch_of(problem_.value_dim);
      clear(tile.out, kFewQueries);
    } else {
      packer_.panel(q, buffers_.staging, tile.q);
    }
    for (int lane = 0; lane < q.count; lane += kLanes) {
      store(tile.sums.maximum + lane, splat(-kInfinity));
      store(tile.sums.exact + lane, Floats{});
      store(tile.sums.rounded + lane, Floats{});
    }
  }

  void attend(Tile& tile, Range keys) const {
    const int lanes = tile.rules.lanes();
    const Matrix scores = buffers_.scores;
    if (tiling_.few()) {
      dot_few(k_rows(keys), tile.q, lanes, buffers_.k, scores);
    } else {
      multiply({.a = as_is(buffers_.k),
                .b = tile.q,
                .c = scores,
                .rows = keys.size(),
                .columns = lanes,
                .depth = problem_.head_dim,
                .pairs = packer_.pairs()});
    }
    tile.rules.score(scores, keys);

    float rescale[kTile];
    exponentiate(scores, keys.size(), lanes, tile.rules.unit(), tile.sums, rescale);
    if (problem_.dropout) {
      tile.rules.kept(*problem_.dropout, keys).fill_unset(scores, keys.size(), lanes, 0);
    }

    if (tiling_.few()) {
      weigh_few(v_rows(keys), scores, lanes, rescale, buffers_.v, tile.out);
      return;
    }
    packer_.tile_across(scores, keys.size(), lanes, problem_.dropout ? nullptr : tile.sums.rounded);
    multiply({.a = transposed(buffers_.v),
              .b = scores,
              .c = tile.out,
              .rows = problem_.value_dim,
              .columns = lanes,
              .depth = keys.size(),
              .pairs = packer_.pairs(),
              .add = std::exchange(tile.started, true),
              .rescale = rescale});
  }

  [[nodiscard]] Partial result_of(const Tile& tile) const {
    if (tiling_.few()) return {tile.sums, tile.out};
    if (tile.started) {
      transpose(tile.out, problem_.value_dim, tile.rules.lanes(), buffers_.staging);
    } else {
      clear(buffers_.staging, tile.rules.lanes());
    }
    return {tile.sums, buffers_.staging};
  }

  void copy(const Partial& from, const Partial& to, int lanes) const {
    for (const auto sum : {&Sums::maximum, &Sums::exact, &Sums::rounded}) {
      std::memcpy(to.sums.*sum, from.sums.*sum, round_up(lanes, kLanes) * sizeof(float));
    }
    for (int lane = 0; lane < lanes; ++lane) {
      std::memcpy(to.out[lane], from.out[lane],
                  round_up(problem_.value_dim, kLanes) * sizeof(float));
    }
  }

  const Call& call_;
  const Problem& problem_;
  const Region& region_;
  const Sequence& sequence_;
  Tiling tiling_;
  Packer packer_;
  int count_;
  KeyBuffers buffers_;
  Tile tiles_[kMaxBlockTiles];
};

}  // namespace rapt::cpu::RAPT_ISA
