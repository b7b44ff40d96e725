// The backward kernel. It has FlashAttention's five GEMMs, on forward's tiles, so that it
// recomputes the same scores to the bit.
//
//   S^T = K Q^T       dP^T = V dO^T       dS = P (dP - delta)
//   dV += P^T dO      dK += dS^T Q        dQ += dS K
//
// Unlike FlashAttention's, a task owns a block of queries, so dQ is finished in cache. dK and dV
// are summed in float32 over all the blocks of a key head, and rounded once. Key tiles go from the
// last to the first, for the reason given in hand_off.hpp.
#pragma once

#include <cmath>

#include "cpu/hand_off.hpp"
#include "cpu/kernels/block_rows.hpp"
#include "cpu/kernels/few_queries.hpp"
#include "cpu/kernels/residual.hpp"
#include "cpu/kernels/softmax.hpp"
#include "rules/lse.hpp"

namespace rapt::cpu::RAPT_ISA {

/// delta = dO . O for each row, with O restored from its residual, and 0 up to whole vectors.
[[gnu::noinline, gnu::flatten]] inline void compute_deltas(const Rows& dout, const Rows& out,
                                                           const RowResidual* residuals,
                                                           float* dots) {
  const RowStarts dout_starts(dout);
  const RowStarts out_starts(out);
  const int count = out.count();
  const int columns = out.columns;
  const i64 strides[] = {dout.tensor.column, out.tensor.column};
  const bool dense = strides[0] == 1 && strides[1] == 1;
  for (int first = 0; first < count; first += kLanes) {
    Square sums{};
    with_element(out.tensor.type, [&]<class T> {
      for (int row = first; row < min(first + kLanes, count); ++row) {
        const T* gradient = dout_starts.at<T>(row);
        const T* rounded = out_starts.at<T>(row);
        const RowResidual residual = residuals[row];
        Floats sum{};
        for_each_vector(columns, dense ? 1 : 0, [&](int column, i64 stride, int left) {
          const i64 step = stride == 1 ? 1 : strides[0];
          const i64 out_step = stride == 1 ? 1 : strides[1];
          Floats exact = load(rounded + column * out_step, out_step, left);
          if constexpr (sizeof(T) == 2) {
            if (residual.bytes != nullptr) exact = residual.restore<T>(exact, column, left);
          }
          sum += exact * load(gradient + column * step, step, left);
        });
        sums.row[row - first] = sum;
      }
    });
    store(dots + first, sums.row_sums());
  }
}

struct BackwardTile : BackwardTileBuffers {
  TileRules rules;
  bool started = false;  ///< `dq` holds something.
};

class BackwardKernel {
 public:
  /// `next` is the task that this thread runs afterwards, or null. `tiles` has room for a block.
  BackwardKernel(const BackwardCall& call, const BackwardTask& task, const BackwardTask* next,
                 Prefetcher& prefetcher, BackwardTile* tiles, Arena& scratch)
      : call_(call),
        problem_(call.problem),
        task_(task),
        block_(task.block),
        next_(next == nullptr ? nullptr : &next->block),
        rows_(call, block_),
        prefetcher_(prefetcher),
        keep_scale_(problem_.dropout ? problem_.dropout->keep_scale : 1),
        buffers_(scratch, problem_),
        gemms_(rows_.gemm_kind(), prefetcher, buffers_.staging),
        v_{buffers_.v, pitch_of(problem_.value_dim)},
        k_across_(gemms_.pairs() ? gemms_.over_keys(buffers_.k_across, problem_.head_dim)
                                 : buffers_.k),
        tiles_(tiles),
        own_outputs_(block_.tiles),
        next_queries_(next == nullptr ? 0 : next->block.tiles) {
    for (int index = 0; index < block_.tiles; ++index) {
      start(tiles_[index], rows_.tile(index), scratch);
    }
  }

  void run(float* own_sums) {
    // The only block of a key head is done with a tile's sums before it starts on the next.
    const bool alone = task_.first && task_.last;
    float* const all_sums = alone || task_.hand_off == nullptr ? own_sums : task_.shared_sums;
    const i64 pitch = alone ? 0 : sums_floats();
    const Range key_tiles = block_.keys.tiles(kTile);
    for (int index = key_tiles.end - 1; index >= key_tiles.begin; --index) {
      float* sums = all_sums + index * pitch;
      const bool more_sums = index > key_tiles.begin && !alone && task_.hand_off == nullptr;
      prefetch_next(index, more_sums ? sums - pitch : nullptr);
      Arena memory(sums);
      run_key_tile(index, {memory, problem_});
    }
    for (int index = 0; index < block_.tiles; ++index) {
      const BackwardTile& tile = tiles_[index];
      store_rows(
          gemms_.query_rows(dq_of(tile), tile.rules.lanes(), problem_.head_dim, tile.started),
          problem_.score.scale, rows_.like_q(call_.gradients.dq, tile.rules.tile()));
      for (int tensor = 0; tensor < kMaxCaptured; ++tensor) {
        if (call_.captured_terms[tensor] == nullptr) continue;
        for_each_query(call_, tile.rules, [&](int lane, int /*head*/, int /*row*/, i64 query) {
          call_.captured_terms[tensor][query] = tile.dcaptured[tensor][lane];
        });
      }
    }
  }

 private:
  static constexpr int kFewRows = 4;  ///< See `sum_deltas`.

  [[nodiscard]] i64 sums_floats() const {
    return kTile * (pitch_of(problem_.head_dim) + pitch_of(problem_.value_dim));
  }
  [[nodiscard]] Matrix dq_of(const BackwardTile& tile) const {
    return gemms_.over_keys(tile.dq, problem_.head_dim);
  }

  [[gnu::noinline]] void start(BackwardTile& tile, QueryTile queries, Arena& memory) const {
    tile = {{memory, problem_}, {call_, block_, queries}};
    const Rows q = rows_.like_q(call_.operands.q, queries);
    const Rows dout = rows_.like_out(call_.gradients.dout, queries);
    gemms_.pack_panel(q, tile.q_rows, tile.q);
    gemms_.pack_panel(dout, tile.dout_rows, tile.dout);
    if (rows_.few()) tile.q = FewQueries::pack(q, tile.q);
    if (gemms_.pairs()) {
      gemms_.pack_across(q, tile.q_rows);
      gemms_.pack_across(dout, tile.dout_rows);
    }
    load_row_stats(tile, dout);
    for (int tensor = 0; tensor < kMaxCaptured; ++tensor) {
      if (call_.captured_terms[tensor] == nullptr) continue;
      for (int lane = 0; lane < kTile; lane += kLanes)
        store(tile.dcaptured[tensor] + lane, Floats{});
    }
  }

  /// Fills in the tile's `maximum`, `inverse_sum` and `delta`.
  void load_row_stats(BackwardTile& tile, const Rows& dout) const {
    const QueryTile queries = tile.rules.tile();
    RowResidual residuals[kTile];
    bool any_one_key = false;
    for_each_query(call_, tile.rules, [&](int lane, int /*head*/, int /*row*/, i64 index) {
      // `inverse_sum` is near 1 only where one key has nearly all of a row's probability.
      constexpr float kNearlyAll = 1 - 0x1p-10F;
      const u8* bytes = call_.residual(index);
      const bool one_key = bytes != nullptr && call_.saved_row(index).inverse_sum > kNearlyAll;
      residuals[lane] = {bytes, one_key ? keep_scale_ : 1};
      any_one_key |= one_key;
    });
    compute_deltas(dout, rows_.like_out(call_.operands.out, queries), residuals, tile.delta);
    // Lanes past the last query get a probability of zero.
    const int last_vector = (queries.lanes() - 1) / kLanes * kLanes;
    store(tile.maximum + last_vector, splat(kInfinity));
    store(tile.inverse_sum + last_vector, Floats{});
    if (any_one_key && block_.sequence->q_rows <= kFewRows) {
      for_each_query(call_, tile.rules, [&](int lane, int /*head*/, int /*row*/, i64 index) {
        tile.maximum[lane] = call_.saved_row(index).maximum;
        tile.inverse_sum[lane] = call_.saved_row(index).inverse_sum;
      });
      sum_deltas(tile);
    }
    for_each_query(call_, tile.rules, [&](int lane, int head, int row, i64 index) {
      const SavedRow terms = call_.operands.saved != nullptr
                                 ? call_.saved_row(index)
                                 : from_lse(head, row, tile.rules.unit());
      // A row that sees nothing has no gradient, whatever arrives for its LSE of -inf.
      if (call_.gradients.dlse.present && (terms.inverse_sum != 0 || terms.sink_probability != 0)) {
        tile.delta[lane] -= per_row(call_.gradients.dlse, head, row);
      }
      tile.maximum[lane] = terms.maximum;
      tile.inverse_sum[lane] = terms.inverse_sum;
      if (call_.sink_terms != nullptr) {
        call_.sink_terms[index] = -terms.sink_probability * tile.delta[lane];
      }
    });
  }

  /// Replaces each delta with the sum of P dP, which costs a further pass over the keys. Where one
  /// key has nearly all of a row's probability, the row's gradient can be as small as the error of
  /// the restored output. That shows only in a short sequence, where no other row's is larger.
  [[gnu::noinline]] void sum_deltas(BackwardTile& tile) const {
    const int lanes = round_up(tile.rules.lanes(), kLanes);
    clear({tile.delta, lanes}, 1);
    float sums[kTile] = {};
    const Range key_tiles = block_.keys.tiles(kTile);
    for (int index = key_tiles.begin; index < key_tiles.end; ++index) {
      const Range keys = tile.rules.visible(block_.key_tile(index));
      if (keys.empty()) continue;
      const TileShape shape = tile.rules.shape(keys);
      gemms_.pack_along(rows_.k(keys), buffers_.k);
      gemms_.pack_along(rows_.v(keys), v_);
      softmax_backward(tile, keys, shape);
      for (int key = 0; key < keys.size(); ++key) {
        for (int lane = 0; lane < lanes; lane += kLanes) {
          store(sums + lane, load(sums + lane) + load(buffers_.dscores[key] + lane));
        }
      }
    }
    for (int lane = 0; lane < lanes; lane += kLanes) store(tile.delta + lane, load(sums + lane));
  }

  [[nodiscard]] i64 start_of(const Strided& tensor, int head, int row) const {
    return tensor.offset(block_.sequence->batch, head, block_.sequence->q_start + row);
  }

  [[nodiscard]] float per_row(const Strided& tensor, int head, int row) const {
    return *tensor.at<float>(start_of(tensor, head, row));
  }

  [[nodiscard]] bool has_gradient(int head, int row) const {
    const Strided& dout = call_.gradients.dout;
    for (int column = 0; column < problem_.value_dim; ++column) {
      if (element_of(dout, start_of(dout, head, row) + column * dout.column) != 0) return true;
    }
    return call_.gradients.dlse.present && per_row(call_.gradients.dlse, head, row) != 0;
  }

  /// An LSE that is too coarse makes the gradients NaN, unless its row adds nothing to them.
  [[nodiscard]] SavedRow from_lse(int head, int row, float scale) const {
    constexpr SavedRow kNothing{kInfinity, 0, 0};
    const Strided& given = call_.operands.lse;
    const auto terms = LseTerms::load(given.at<float>(start_of(given, head, row)), given.column);
    if (terms.rounded == -kInfinity) return kNothing;
    if (terms.is_too_coarse()) return has_gradient(head, row) ? SavedRow{0, kNan, kNan} : kNothing;

    const LseTerms lse = terms.known();
    const auto [shift, rest] = lse.shifted(scale, 1 / scale);
    // A factor beyond this would only multiply zeros: no score of these keys is near the shift.
    constexpr float kMaxLogFactor = 80;
    SavedRow found{rest == kInfinity ? kInfinity : shift, expf(min(-rest, kMaxLogFactor)), 0};
    if (const Strided& sinks = call_.operands.sinks; sinks.present) {
      const float sink = element_of(sinks, head * sinks.head);
      found.sink_probability = expf(sink - lse.rounded - lse.to_maximum - lse.log_sum);
    }
    return found;
  }

  /// Queues prefetches of what is needed after key tile number `index`.
  [[gnu::noinline]] void prefetch_next(int index, const float* following_sums) {
    const Operands& operands = call_.operands;
    const GradientOperands& gradients = call_.gradients;
    const Range keys = block_.key_tile(index);
    const Range following = block_.key_tile(index - 1);
    if (task_.last) {
      prefetcher_.add(rows_.like_k(gradients.dk, keys));
      prefetcher_.add(rows_.like_v(gradients.dv, keys));
    }
    if (!following.empty() && any_sees(tiles_, block_.tiles, following)) {
      rows_.fetch_keys(prefetcher_, following);
      for (int which = 0; task_.dbias != nullptr && which < 2; ++which) {
        rows_.fetch_scores(prefetcher_, task_.dbias->of[which], following);
      }
      if (following_sums != nullptr) {
        const int bytes = static_cast<int>(sums_floats() * sizeof(float) / (2 * kTile));
        prefetcher_.add(following_sums, bytes, 2 * kTile, bytes);
      }
    }
    const int key_tiles = index + 1 - block_.keys.begin / kTile;
    const Range own = own_outputs_.next(key_tiles);
    for (int tile = own.begin; tile < own.end; ++tile) {
      prefetcher_.add(rows_.like_q(gradients.dq, tiles_[tile].rules.tile()));
    }
    if (const Range queries = next_queries_.next(key_tiles);
        next_ != nullptr && (!queries.empty() || following.empty())) {
      const BlockRows next(call_, *next_);
      for (int tile = queries.begin; tile < queries.end; ++tile) {
        prefetcher_.add(next.like_q(operands.q, next.tile(tile)));
        prefetcher_.add(next.like_out(gradients.dout, next.tile(tile)));
        prefetcher_.add(next.like_out(operands.out, next.tile(tile)));
        next.fetch_saved(prefetcher_, next.tile(tile));
      }
      if (following.empty()) next.fetch_keys(prefetcher_, next_->last_key_tile());
    }
    const int lanes = block_.tiles == 0 ? 0 : tiles_[0].rules.lanes();
    const int elements = lanes * (2 * keys.size() + problem_.head_dim) +
                         keys.size() * (problem_.head_dim + problem_.value_dim);
    prefetcher_.pace(block_.tiles * gemms_.steps_in(elements));
  }

  void run_key_tile(int index, const KeyGradients& sums) {
    const Range keys = block_.key_tile(index);
    const bool seen_by_any = any_sees(tiles_, block_.tiles, keys);
    if (seen_by_any) {
      // Keys past the last visible one may hold anything, even NaN, so they are not read.
      const Range rows = tiles_[block_.tiles - 1].rules.tile().rows;
      const Range read{keys.begin, min(keys.end, block_.sequence->keys_of_any(rows).end)};
      gemms_.pack_along(rows_.k(read), buffers_.k);
      if (gemms_.pairs()) gemms_.pack_over_keys(rows_.k(read), k_across_);
      gemms_.pack_along(rows_.v(read), v_);
    }
    if (task_.hand_off != nullptr) task_.hand_off->acquire(index);
    if (task_.first) {
      clear(sums.dk, round_up(keys.size(), kLine));
      clear(sums.dv, round_up(keys.size(), kLine));
    }
    for (int tile = 0; seen_by_any && tile < block_.tiles; ++tile) {
      const Range seen = tiles_[tile].rules.visible(keys);
      if (!seen.empty()) differentiate(tiles_[tile], seen, sums);
    }
    if (task_.last) {
      store_rows(sums.dk, problem_.score.scale, rows_.like_k(call_.gradients.dk, keys));
      store_rows(sums.dv, keep_scale_, rows_.like_v(call_.gradients.dv, keys));
    }
    if (task_.hand_off != nullptr) task_.hand_off->release(index);
  }

  /// Leaves P, after dropout, in `scores`, and dS in `dscores`.
  void softmax_backward(const BackwardTile& tile, Range keys, TileShape shape) const {
    const Matrix scores = buffers_.scores;
    const Matrix dscores = buffers_.dscores;

    if (rows_.few()) {
      HeadRows nothing(rows_.k({}), 1);
      FewQueries(call_, block_, shape.lanes, buffers_.staging)
          .dot({rows_.k(keys), 1}, tile.q, scores, nothing);
    } else {
      gemms_.dot(buffers_.k, tile.q, problem_.head_dim, shape, scores);
    }
    tile.rules.score(scores, keys, &buffers_.derivatives);
    gemms_.dot(v_, tile.dout, problem_.value_dim, shape, dscores);

    if (problem_.dropout) {
      probs_and_dscores<Precision::float32>(tile, shape, tile.rules.kept(*problem_.dropout, keys));
    } else if (gemms_.pairs()) {
      probs_and_dscores<Precision::bfloat16>(tile, shape, AllSet{});
    } else {
      probs_and_dscores<Precision::float32>(tile, shape, AllSet{});
    }
  }

  /// The same, then back through the score program and the biases to the gradient of q . k.
  void score_gradients(const BackwardTile& tile, Range keys, TileShape shape) const {
    softmax_backward(tile, keys, shape);
    const Matrix dscores = buffers_.dscores;
    tile.rules.chain(1, dscores, keys, buffers_.derivatives, tile.dcaptured);
    for (int which = 0; task_.dbias != nullptr && which < 2; ++which) {
      const Strided& sums = task_.dbias->of[which];
      if (sums.present) tile.rules.add_to_dbias(dscores, keys, sums, buffers_.spare);
    }
    tile.rules.chain(0, dscores, keys, buffers_.derivatives, tile.dcaptured);
  }

  /// From scores and dP to P and dS, in place. It overruns the keys to a multiple of `kInterleave`.
  template <Precision kPrecision, class Bits>
  [[gnu::noinline, gnu::flatten]] void probs_and_dscores(const BackwardTile& tile, TileShape shape,
                                                         const Bits& kept) const {
    const Matrix scores = buffers_.scores;
    const Matrix dscores = buffers_.dscores;
    const float to_log2 = tile.rules.unit() * kLog2E;
    const float keep_scale = keep_scale_;
    for (int lane = 0; lane < shape.lanes; lane += kLanes) {
      const Floats maximum = load(tile.maximum + lane);
      const Floats inverse_sum = load(tile.inverse_sum + lane);
      const Floats delta = load(tile.delta + lane);
      for (int first = 0; first < shape.keys; first += kInterleave) {
        Floats probs[kInterleave];
        probs_of<kPrecision>(scores, first, lane, maximum, to_log2, probs);
        interleave<kInterleave>([&](int i) {
          const int key = first + i;
          const auto dropped = kept.unset(key, lane);
          const Floats probability = probs[i] * inverse_sum;
          const Floats gradient = dropped ? Floats{} : load(dscores[key] + lane);
          store(scores[key] + lane, dropped ? Floats{} : probability);
          store(dscores[key] + lane, probability * (gradient * keep_scale - delta));
        });
      }
    }
  }

  void differentiate(BackwardTile& tile, Range keys, const KeyGradients& sums) const {
    const TileShape shape = tile.rules.shape(keys);
    score_gradients(tile, keys, shape);
    gemms_.add_over_queries(buffers_.scores, buffers_.spare, tile.dout_rows, problem_.value_dim,
                            shape, sums.dv);
    gemms_.add_over_queries(buffers_.dscores, buffers_.spare, tile.q_rows, problem_.head_dim, shape,
                            sums.dk);
    gemms_.pair_keys(buffers_.dscores, shape);
    gemms_.add_over_keys(buffers_.dscores, k_across_, problem_.head_dim, shape, dq_of(tile),
                         std::exchange(tile.started, true));
  }

  const BackwardCall& call_;
  const Problem& problem_;
  const BackwardTask& task_;
  const Block& block_;
  const Block* next_;
  BlockRows rows_;
  Prefetcher& prefetcher_;
  float keep_scale_;
  BackwardKeyBuffers buffers_;
  TileGemms gemms_;
  Matrix v_;
  Matrix k_across_;
  BackwardTile* tiles_;
  PrefetchSpread own_outputs_;
  PrefetchSpread next_queries_;
};

}  // namespace rapt::cpu::RAPT_ISA
