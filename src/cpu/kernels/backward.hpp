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

#include "cpu/kernels/few_queries.hpp"
#include "cpu/kernels/leading_scores.hpp"
#include "cpu/kernels/residual.hpp"
#include "cpu/kernels/subnormals.hpp"
#include "cpu/sparse_keys.hpp"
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
  static constexpr int kMaxTiles = kMaxBlockTiles;

  /// `next` is the block that this thread runs afterwards, or null. `tiles` has `kMaxTiles`.
  BackwardKernel(const BackwardCall& call, const BackwardTask& task, const Block* next,
                 Prefetcher& prefetcher, BackwardTile* tiles, Arena scratch)
      : call_(call),
        task_(task),
        next_(next),
        prefetcher_(prefetcher),
        tiles_(tiles),
        buffers_(scratch, problem_) {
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
      const bool shown = sparse_.shows(index);
      if (shown || task_.last) prefetch_next(index, more_sums ? sums - pitch : nullptr);
      Arena memory(sums);
      run_key_tile(index, shown, {memory, problem_});
    }
    for (int index = 0; index < block_.tiles; ++index) {
      const BackwardTile& tile = tiles_[index];
      store_rows(
          gemms_.query_rows(dq_of(tile), tile.rules.lanes(), problem_.head_dim, tile.started),
          problem_.score.scale, rows_.like_q(call_.gradients.dq, tile.rules.queries()));
    }
  }

 private:
  [[nodiscard]] i64 sums_floats() const {
    return kTile * (pitch_of(problem_.head_dim) + pitch_of(problem_.value_dim));
  }
  [[nodiscard]] Matrix dq_of(const BackwardTile& tile) const {
    return gemms_.over_keys(tile.dq, problem_.head_dim);
  }

  [[gnu::noinline]] void start(BackwardTile& tile, QueryTile queries, Arena& memory) const {
    tile = {{memory, problem_}, {call_, rows_, queries}};
    const Rows q = rows_.like_q(call_.operands.q, queries);
    const Rows dout = rows_.like_out(call_.gradients.dout, queries);
    const Magnitudes of_q = score_gemms_.pack_panel(q, tile.q_rows, tile.q);
    const Magnitudes of_dout = gemms_.pack_panel(dout, tile.dout_rows, tile.dout);
    if (gemms_.pairs()) {
      check_queries(rows_, of_q, problem_.score.scale);
      check_factor(rows_, of_q, kLeastInputExponent);
      check_factor(rows_, of_dout, kLeastDoutExponent);
    }
    if (rows_.few()) tile.q = few::pack(q, tile.q);
    if (score_gemms_.pairs()) gemms_.pack_across(q, tile.q_rows);
    if (gemms_.pairs()) gemms_.pack_across(dout, tile.dout_rows);
    load_row_stats(tile, dout);
  }

  /// Fills in the tile's `maximum`, `inverse_sum` and `delta`.
  void load_row_stats(BackwardTile& tile, const Rows& dout) const {
    // Lanes past the last query get a probability of zero.
    const int last_vector = (tile.rules.lanes() - 1) / kLanes * kLanes;
    store(tile.maximum + last_vector, splat(kInfinity));
    store(tile.inverse_sum + last_vector, Floats{});
    float sink_probs[kTile];
    RowResidual residuals[kTile];
    bool any_one_key = false;
    tile.rules.for_each_query([&](Query query) {
      const SavedRow saved = call_.operands.saved != nullptr ? call_.saved_row(query.index)
                                                             : from_lse(query, tile.rules.unit());
      tile.maximum[query.lane] = saved.maximum;
      tile.inverse_sum[query.lane] = saved.inverse_sum;
      sink_probs[query.lane] = saved.sink_probability;
      // `inverse_sum` is near 1 only where one key has nearly all of a row's probability.
      constexpr float kNearlyAll = 1 - 0x1p-10F;
      const u8* bytes = call_.residual(*block_.sequence, query.head, query.row);
      const bool one_key =
          call_.operands.saved != nullptr && bytes != nullptr && saved.inverse_sum > kNearlyAll;
      residuals[query.lane] = {bytes, one_key ? keep_scale_ : 1};
      any_one_key |= one_key;
    });
    compute_deltas(dout, rows_.like_out(call_.operands.out, tile.rules.queries()), residuals,
                   tile.delta);
    constexpr int kShortSequence = 4;
    if (any_one_key && block_.sequence->q_rows <= kShortSequence) sum_deltas(tile);
    tile.rules.for_each_query([&](Query query) {
      float& delta = tile.delta[query.lane];
      const float sink = sink_probs[query.lane];
      // A row that sees nothing has no gradient, whatever arrives for its LSE of -inf.
      if (tile.inverse_sum[query.lane] != 0 || sink != 0) delta -= dlse_of(query);
      if (call_.gradients.dsinks.present) call_.sink_terms[query.index] = -sink * delta;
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
      score_gemms_.pack_along(rows_.k(keys), buffers_.k);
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

  [[nodiscard]] float dlse_of(Query query) const {
    const Strided& dlse = call_.gradients.dlse;
    return dlse.present ? *dlse.at<float>(rows_.start_of(dlse, query)) : 0;
  }

  [[nodiscard]] bool has_gradient(Query query) const {
    const Strided& dout = call_.gradients.dout;
    for (int column = 0; column < problem_.value_dim; ++column) {
      if (element_of(dout, rows_.start_of(dout, query) + column * dout.column) != 0) return true;
    }
    return dlse_of(query) != 0;
  }

  /// An LSE that is too coarse makes the gradients NaN, unless its row adds nothing to them.
  [[nodiscard]] SavedRow from_lse(Query query, float scale) const {
    constexpr SavedRow kNothing{kInfinity, 0, 0};
    const Strided& given = call_.operands.lse;
    const auto terms = LseTerms::load(given.at<float>(rows_.start_of(given, query)), given.column);
    if (terms.rounded == -kInfinity) return kNothing;
    if (terms.is_too_coarse()) return has_gradient(query) ? SavedRow{0, kNan, kNan} : kNothing;

    const LseTerms lse = terms.known();
    const auto [shift, rest] = lse.shifted(scale, 1 / scale);
    // A factor beyond this would only multiply zeros: no score of these keys is near the shift.
    constexpr float kMaxLogFactor = 80;
    SavedRow found{rest == kInfinity ? kInfinity : shift, expf(min(-rest, kMaxLogFactor)), 0};
    if (const Strided& sinks = call_.operands.sinks; sinks.present) {
      const float sink = element_of(sinks, query.head * sinks.head);
      found.sink_probability = expf(sink - lse.rounded - lse.to_maximum - lse.log_sum);
    }
    return found;
  }

  /// Queues prefetches of what is needed after key tile number `index`.
  [[gnu::noinline]] void prefetch_next(int index, const float* following_sums) {
    const GradientOperands& gradients = call_.gradients;
    const Range keys = block_.key_tile(index);
    const Range following = block_.key_tile(index - 1);
    if (task_.last) {
      prefetcher_.add(rows_.like_k(gradients.dk, keys));
      prefetcher_.add(rows_.like_v(gradients.dv, keys));
    }
    if (!following.empty() && any_sees(tiles_, block_.tiles, following)) {
      rows_.fetch_keys(prefetcher_, following);
      for (const Strided& sums : *task_.dbias) rows_.fetch_scores(prefetcher_, sums, following);
      if (following_sums != nullptr) {
        const int bytes = static_cast<int>(sums_floats() * sizeof(float) / (2 * kTile));
        prefetcher_.add(following_sums, bytes, 2 * kTile, bytes);
      }
    }
    const int key_tiles = index + 1 - block_.keys.begin / kTile;
    own_outputs_.step(block_.tiles, key_tiles, [&](int tile) {
      prefetcher_.add(rows_.like_q(gradients.dq, tiles_[tile].rules.queries()));
    });
    if (next_ != nullptr) {
      const BlockRows next(call_, *next_);
      next_inputs_.step(next_->tiles, key_tiles, [&](int tile) {
        prefetcher_.add(next.like_q(call_.operands.q, next.tile(tile)));
        prefetcher_.add(next.like_out(gradients.dout, next.tile(tile)));
        prefetcher_.add(next.like_out(call_.operands.out, next.tile(tile)));
        next.fetch_saved(prefetcher_, next.tile(tile));
      });
      if (following.empty()) next.fetch_keys(prefetcher_, next_->last_key_tile());
    }
    const int lanes = block_.tiles == 0 ? 0 : tiles_[0].rules.lanes();
    const int elements = lanes * (2 * keys.size() + problem_.head_dim) +
                         keys.size() * (problem_.head_dim + problem_.value_dim);
    prefetcher_.pace(block_.tiles * gemms_.steps_in(elements));
  }

  void run_key_tile(int index, bool shown, const KeyGradients& sums) {
    const Range keys = block_.key_tile(index);
    const bool seen_by_any = shown && any_sees(tiles_, block_.tiles, keys);
    if (seen_by_any) {
      // Keys past the last visible one may hold anything, even NaN, so they are not read.
      const Range rows = tiles_[block_.tiles - 1].rules.queries().rows;
      const Range read{keys.begin, min(keys.end, block_.sequence->keys_of_any(rows).end)};
      const Magnitudes of_k = score_gemms_.pack_along<true>(rows_.k(read), buffers_.k);
      if (score_gemms_.pairs()) gemms_.pack_over_keys(rows_.k(read), k_across_);
      const Magnitudes of_v = gemms_.pack_along<true>(rows_.v(read), v_);
      if (gemms_.pairs()) {
        check_values(rows_, of_v);
        check_factor(rows_, of_k, kLeastInputExponent);
        check_factor(rows_, of_v, kLeastInputExponent);
      }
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
      few::HeadRows nothing(rows_.k({}), 1);
      few::dot(rows_, {rows_.k(keys), 1}, tile.q, scores, buffers_.staging, nothing);
    } else {
      score_gemms_.dot_for_scores(buffers_.k, tile.q, problem_, shape, scores, rows_.is_long());
    }
    tile.rules.score(scores, keys, &buffers_.derivatives);
    const float* maxima = leading_.refine(tile.rules, keys, scores, tile.maximum);
    gemms_.dot(v_, tile.dout, problem_.value_dim, shape, dscores);

    if (problem_.dropout) {
      probs_and_dscores<Precision::float32>(tile, maxima, shape,
                                            tile.rules.kept(*problem_.dropout, keys));
    } else if (gemms_.pairs()) {
      probs_and_dscores<Precision::bfloat16>(tile, maxima, shape, AllSet{});
    } else {
      probs_and_dscores<Precision::float32>(tile, maxima, shape, AllSet{});
    }
  }

  /// From scores and dP to P and dS, in place. It overruns the keys to a multiple of `kInterleave`.
  template <Precision kPrecision, class Bits>
  [[gnu::noinline, gnu::flatten]] void probs_and_dscores(const BackwardTile& tile,
                                                         const float* maxima, TileShape shape,
                                                         const Bits& kept) const {
    const Matrix scores = buffers_.scores;
    const Matrix dscores = buffers_.dscores;
    const float to_log2 = tile.rules.unit() * kLog2E;
    const float keep_scale = keep_scale_;
    for (int lane = 0; lane < shape.lanes; lane += kLanes) {
      const Floats maximum = load(maxima + lane);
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
    softmax_backward(tile, keys, shape);
    // Back through the score program and the biases, to the gradient of q . k.
    tile.rules.add_to_tables(buffers_.dscores, keys, buffers_.derivatives, call_.table_sums);
    tile.rules.chain(1, buffers_.dscores, keys, buffers_.derivatives, call_.captured_terms);
    for (const Strided& dbias : *task_.dbias) {
      if (dbias.present) tile.rules.add_to_dbias(buffers_.dscores, keys, dbias, buffers_.spare);
    }
    tile.rules.chain(0, buffers_.dscores, keys, buffers_.derivatives, call_.captured_terms);

    gemms_.add_over_queries(buffers_.scores, buffers_.spare, tile.dout_rows, problem_.value_dim,
                            shape, sums.dv);
    gemms_.add_over_queries(buffers_.dscores, buffers_.spare, tile.q_rows, problem_.head_dim, shape,
                            sums.dk);
    gemms_.pair_keys(buffers_.dscores, shape);
    gemms_.add_over_keys(buffers_.dscores, k_across_, problem_.head_dim, shape, dq_of(tile),
                         std::exchange(tile.started, true));
  }

  const BackwardCall& call_;
  const BackwardTask& task_;
  const Problem& problem_ = call_.problem;
  const Block& block_ = task_.block;
  const Block* next_;
  Prefetcher& prefetcher_;
  BackwardTile* tiles_;
  BackwardKeyBuffers buffers_;
  BlockRows rows_{call_, block_};
  LeadingScores leading_{call_, rows_};
  SparseKeys sparse_{call_, block_};
  TileGemms score_gemms_{rows_.gemm_kind(), prefetcher_, buffers_.staging};
  /// The other four. They are in pairs only if that one is.
  TileGemms gemms_{rows_.gradient_gemm_kind(), prefetcher_, buffers_.staging};
  Matrix v_{buffers_.v, pitch_of(problem_.value_dim)};
  Matrix k_across_ =
      score_gemms_.pairs() ? gemms_.over_keys(buffers_.k_across, problem_.head_dim) : buffers_.k;
  float keep_scale_ = problem_.dropout ? problem_.dropout->keep_scale : 1;
  PrefetchSpread own_outputs_;
  PrefetchSpread next_inputs_;
};

}  // namespace rapt::cpu::RAPT_ISA
