// The backward kernel. It keeps forward's tiles, so that it recomputes the same scores to the bit.
//
//   scores^T = K q^T       dP^T = V dout^T       dS = P (dP - delta)
//   dv += P^T dout         dk += dS^T q          dq^T += K^T dS^T
//
// Blocks of query tiles are the outer loop, so dq is finished in cache. dk and dv are summed in
// float32 over all of them, and over the query heads of a group, and rounded once.
#pragma once

#include <cmath>

#include "cpu/kernels/few_queries.hpp"
#include "cpu/kernels/residual.hpp"
#include "cpu/kernels/scores.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The dot product of a row of floats with a row of the output, refined by `residual` if not null.
template <class T>
[[gnu::flatten]] float dot_output(const float* row, const T* out, i64 stride, int columns,
                                  const u8* residual) {
  Floats sum{};
  for_each_vector(columns, stride, [&](int column, i64 stride, int count) {
    Floats exact = load(out + column * stride, stride, count);
    if constexpr (sizeof(T) == 2) {
      if (residual != nullptr) exact = with_residual<T>(exact, residual + column, count);
    }
    sum += exact * load(row + column);
  });
  return sum_of_lanes(sum);
}

class BackwardKernel {
 public:
  BackwardKernel(const BackwardCall& call, const BackwardTask& task, const BiasSums& dbias,
                 Arena& scratch)
      : call_(call),
        problem_(call.problem),
        task_(task),
        dbias_(dbias),
        sequence_(*task.region.sequence),
        tiling_(sequence_.q_rows, problem_.group()),
        packer_(problem_.type == Scalar::bfloat16 && !tiling_.few()),
        keep_scale_(problem_.dropout ? problem_.dropout->keep_scale : 1),
        buffers_(scratch, problem_),
        sums_(scratch, problem_, task.dkv ? task.region.keys.size() : 0),
        tile_memory_(scratch) {}

  void run() {
    const Region& region = task_.region;
    if (task_.dkv) {
      clear(sums_.dk, region.keys.size());
      clear(sums_.dv, region.keys.size());
    }
    int count = 0;
    Arena memory = tile_memory_;
    for (i64 index = 0; index < region.tiles; ++index) {
      const QueryTile queries = tiling_.tile(region.kv_head, region.first_tile + index);
      if (!task_.dq && sequence_.keys_of_any(queries.rows).meet(region.keys).empty()) continue;
      start(tiles_[count++], queries, memory);
      if (count == call_.block_tiles) {
        run_block(std::exchange(count, 0));
        memory = tile_memory_;
      }
    }
    run_block(count);
    if (task_.dkv) store_key_gradients();
  }

 private:
  struct Tile : BackwardTileBuffers {
    TileRules rules;
    bool started = false;  ///< `dq` holds something.
  };

  [[nodiscard]] Rows query_rows(const Strided& tensor, const Tile& tile, int columns) const {
    return Rows::of_queries(tensor, sequence_, tile.rules.tile(), columns);
  }
  [[nodiscard]] Rows key_rows(const Strided& tensor, Range keys, int columns) const {
    return Rows::of_keys(tensor, sequence_, task_.region.kv_head, keys, columns);
  }

  [[gnu::noinline]] void start(Tile& tile, QueryTile queries, Arena& memory) const {
    tile = {{memory, problem_}, {call_, sequence_, queries}};
    if (call_.operands.saved == nullptr) tile.rules.use_true_scores();
    const Rows q = query_rows(call_.operands.q, tile, problem_.head_dim);
    const Rows dout = query_rows(call_.gradients.dout, tile, problem_.value_dim);

    if (tiling_.few()) {
      tile.q = pack_few(q, tile.q);
    } else {
      packer_.panel(q, buffers_.staging, tile.q);
    }
    packer_.panel(dout, buffers_.staging, tile.dout);
    if (task_.dkv) {
      packer_.across(q, tile.q_rows);
      packer_.across(dout, tile.dout_rows);
    }
    if (packer_.pairs()) widen_rows(dout, buffers_.staging);
    read_row_terms(tile, buffers_.staging);
  }

  /// Fills in the tile's maximum, weight and delta, given its rows of dout as floats.
  void read_row_terms(Tile& tile, Matrix dout) const {
    const Operands& operands = call_.operands;
    const QueryTile queries = tile.rules.tile();
    const Rows out = query_rows(operands.out, tile, problem_.value_dim);
    // Lanes past the last query get a probability of zero.
    for (float* terms : {tile.maximum, tile.weight, tile.delta}) clear({terms, kTile}, 1);
    int lane = 0;
    for (int head = queries.heads.begin; head < queries.heads.end; ++head) {
      for (int row = queries.rows.begin; row < queries.rows.end; ++row, ++lane) {
        const i64 index = call_.row_index(sequence_, head, row);
        const bool saved = operands.saved != nullptr;
        const u8* residual =
            saved && problem_.type != Scalar::float32 ? call_.residual(index) : nullptr;
        float delta = with_element(problem_.type, [&]<class T> {
          return dot_output(dout[lane], out.at<T>(lane), operands.out.column, out.columns,
                            residual);
        });
        if (call_.gradients.dlse.present) delta -= per_row(call_.gradients.dlse, head, row);
        const SavedRow terms = saved ? call_.saved_row(index) : from_lse(head, row);
        tile.maximum[lane] = terms.maximum;
        tile.weight[lane] = terms.weight;
        tile.delta[lane] = delta;
        if (task_.dq && call_.sink_terms != nullptr) {
          call_.sink_terms[index] = -terms.sink_probability * delta;
        }
      }
    }
  }

  [[nodiscard]] float per_row(const Strided& tensor, int head, int row) const {
    return *tensor.at<float>(tensor.offset(sequence_.batch, head, sequence_.q_start + row));
  }

  [[nodiscard]] SavedRow from_lse(int head, int row) const {
    const float lse = per_row(call_.operands.lse, head, row);
    if (lse == -kInfinity) return {0, 0, 0};
    const Strided& sinks = call_.operands.sinks;
    return {lse, 1, sinks.present ? expf(element_of(sinks, head * sinks.head) - lse) : 0};
  }

  [[gnu::noinline]] void run_block(int count) {
    const Range reach = keys_in_reach(task_.region, tiles_, count);
    for (int first = reach.begin; first < reach.end; first += kTile) {
      const Range keys = reach.meet({first, first + kTile});
      bool packed = false;
      for (int index = 0; index < count; ++index) {
        const Range seen = tiles_[index].rules.visible(keys);
        if (seen.empty()) continue;
        if (!std::exchange(packed, true)) pack_keys(keys);
        differentiate(tiles_[index], seen);
      }
    }
    for (int index = 0; task_.dq && index < count; ++index) {
      const Tile& tile = tiles_[index];
      if (tile.started) {
        transpose(tile.dq, problem_.head_dim, tile.rules.lanes(), buffers_.staging);
      } else {
        clear(buffers_.staging, tile.rules.lanes());
      }
      store_rows(buffers_.staging, problem_.score.scale,
                 query_rows(call_.gradients.dq, tile, problem_.head_dim));
    }
  }

  void pack_keys(Range keys) const {
    const Rows k = key_rows(call_.operands.k, keys, problem_.head_dim);
    packer_.along(k, buffers_.k);
    if (task_.dq && packer_.pairs()) packer_.across(k, buffers_.k_across);
    packer_.along(key_rows(call_.operands.v, keys, problem_.value_dim), buffers_.v);
  }

  /// Leaves the probabilities, after dropout, in `scores`, and the products' gradient in `dscores`.
  void score_gradients(const Tile& tile, Range keys) const {
    const int lanes = tile.rules.lanes();
    const int rows = keys.size();
    const bool pairs = packer_.pairs();
    const Matrix scores = buffers_.scores;
    const Matrix dscores = buffers_.dscores;
    const Matrix slopes = buffers_.slopes;

    if (tiling_.few()) {
      dot_few(key_rows(call_.operands.k, keys, problem_.head_dim), tile.q, lanes, buffers_.staging,
              scores);
    } else {
      multiply({.a = as_is(buffers_.k),
                .b = tile.q,
                .c = scores,
                .rows = rows,
                .columns = lanes,
                .depth = problem_.head_dim,
                .pairs = pairs});
    }
    tile.rules.score(scores, keys, slopes);
    multiply({.a = as_is(buffers_.v),
              .b = tile.dout,
              .c = dscores,
              .rows = rows,
              .columns = lanes,
              .depth = problem_.value_dim,
              .pairs = pairs});

    if (problem_.dropout) {
      const LaneBits kept = tile.rules.kept(*problem_.dropout, keys);
      kept.fill_unset(dscores, rows, lanes, 0);
      softmax_gradient(tile, rows);
      if (task_.dkv) kept.fill_unset(scores, rows, lanes, 0);
    } else {
      softmax_gradient(tile, rows);
    }
    for (const Strided& sums : dbias_.of) {
      if (sums.present) tile.rules.add_to_dbias(dscores, keys, sums, buffers_.pairs);
    }
    if (problem_.score.softcap != 0) {
      update(dscores, rows, lanes, [=](Floats gradient, int key, int lane) {
        return gradient * load(slopes[key] + lane);
      });
    }
  }

  /// From scores and dP to P and dS, in place.
  [[gnu::noinline]] void softmax_gradient(const Tile& tile, int keys) const {
    const Matrix scores = buffers_.scores;
    const Matrix dscores = buffers_.dscores;
    const float to_log2 = tile.rules.unit() * kLog2E;
    const float keep_scale = keep_scale_;
    for (int lane = 0; lane < tile.rules.lanes(); lane += kLanes) {
      const Floats maximum = load(tile.maximum + lane);
      const Floats weight = load(tile.weight + lane);
      const Floats delta = load(tile.delta + lane);
#pragma GCC unroll 4
      for (int key = 0; key < keys; ++key) {
        const Floats probability = exp2((load(scores[key] + lane) - maximum) * to_log2) * weight;
        store(scores[key] + lane, probability);
        store(dscores[key] + lane, probability * (load(dscores[key] + lane) * keep_scale - delta));
      }
    }
  }

  void differentiate(Tile& tile, Range keys) const {
    score_gradients(tile, keys);
    const int lanes = tile.rules.lanes();
    const int rows = keys.size();
    const bool pairs = packer_.pairs();
    if (task_.dkv) {
      const auto add_over_queries = [&](Matrix weights, Matrix query_rows, Matrix sums,
                                        int columns) {
        multiply({.a = as_is(packer_.tile_along(weights, rows, lanes, buffers_.pairs)),
                  .b = query_rows,
                  .c = sums.from_row(keys.begin - task_.region.keys.begin),
                  .rows = rows,
                  .columns = columns,
                  .depth = lanes,
                  .pairs = pairs,
                  .add = true});
      };
      add_over_queries(buffers_.scores, tile.dout_rows, sums_.dv, problem_.value_dim);
      add_over_queries(buffers_.dscores, tile.q_rows, sums_.dk, problem_.head_dim);
    }
    if (task_.dq) {
      packer_.tile_across(buffers_.dscores, rows, lanes);
      multiply({.a = transposed(pairs ? buffers_.k_across : buffers_.k),
                .b = buffers_.dscores,
                .c = tile.dq,
                .rows = problem_.head_dim,
                .columns = lanes,
                .depth = rows,
                .pairs = pairs,
                .add = std::exchange(tile.started, true)});
    }
  }

  void store_key_gradients() const {
    const Range all = task_.region.keys;
    for (int first = all.begin; first < all.end; first += kTile) {
      const Range keys = all.meet({first, first + kTile});
      store_rows(sums_.dk.from_row(first - all.begin), problem_.score.scale,
                 key_rows(call_.gradients.dk, keys, problem_.head_dim));
      store_rows(sums_.dv.from_row(first - all.begin), keep_scale_,
                 key_rows(call_.gradients.dv, keys, problem_.value_dim));
    }
  }

  const BackwardCall& call_;
  const Problem& problem_;
  const BackwardTask& task_;
  const BiasSums& dbias_;
  const Sequence& sequence_;
  Tiling tiling_;
  Packer packer_;
  float keep_scale_;
  BackwardKeyBuffers buffers_;
  KeyGradients sums_;
  Arena tile_memory_;
  Tile tiles_[kMaxBlockTiles];
};

}  // namespace rapt::cpu::RAPT_ISA
