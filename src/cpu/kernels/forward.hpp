// The forward kernel: FlashAttention-2's online softmax, for a block of query tiles.
//
//   S^T = K Q^T      K is broadcast; Q^T is packed once for the task
//   O  += P V        P is broadcast, straight from the transposed tile of scores
//
// The mainloop packs a tile of K and V once and applies it to every query tile of the block, so
// memory does not grow with length. The transposed tiles and the prefetching are new here.
#pragma once

#include "cpu/kernels/epilogue.hpp"
#include "cpu/kernels/few_queries.hpp"
#include "cpu/kernels/leading_scores.hpp"
#include "cpu/kernels/subnormals.hpp"
#include "cpu/sparse_keys.hpp"

namespace rapt::cpu::RAPT_ISA {

struct ForwardTile : ForwardTileBuffers {
  TileRules rules;
  bool started = false;  ///< `out` holds something.
};

class ForwardKernel {
 public:
  static constexpr int kMaxTiles = (kHasPairs ? 2 : 1) * kMaxBlockTiles;  ///< AMX may halve them.

  /// `next` is the block that this thread runs afterwards, or null. `tiles` has `kMaxTiles`.
  ForwardKernel(const Call& call, const ForwardTask& task, const Block* next,
                Prefetcher& prefetcher, ForwardTile* tiles, Arena scratch)
      : call_(call),
        task_(task),
        next_(next),
        prefetcher_(prefetcher),
        tiles_(tiles),
        buffers_(scratch, problem_) {
    for (int index = 0; index < block_.tiles; ++index) {
      ForwardTileBuffers memory(scratch, problem_);
      QueryTile queries = rows_.tile(index);
      // Overlapping works on two tiles at once. They are halved, so that both fit the L1 cache.
      constexpr int kHalf = kTile / 2;
      if (may_overlap() && task.partial == nullptr && queries.rows.size() > kHalf) {
        start(tiles_[count_++], {queries.heads, {queries.rows.begin, queries.rows.begin + kHalf}},
              memory);
        queries.rows.begin += kHalf;
        for (float** lanes : {&memory.q.data, &memory.out, &memory.stats.maximum, &memory.stats.sum,
                              &memory.stats.rounded_sum, &memory.stats.max_score}) {
          *lanes += kHalf;
        }
      }
      start(tiles_[count_++], queries, memory);
    }
  }

  void run() {
    for (Range keys = seen_from(block_.keys.begin / kTile); !keys.empty();) {
      const Range following = seen_from(keys.begin / kTile + 1);
      if (rows_.few()) {
        attend_few(tiles_[0], tiles_[0].rules.visible(keys), following);
      } else {
        prefetch_next(keys, following);
        attend(keys);
      }
      keys = following;
    }
    for (int index = 0; index < count_; ++index) {
      const ForwardTile& tile = tiles_[index];
      const int lanes = tile.rules.lanes();
      const Partial result{
          tile.stats, gemms_.query_rows(out_of(tile), lanes, problem_.value_dim, tile.started)};
      if (task_.partial != nullptr) {
        copy(result, *task_.partial, lanes);
      } else {
        epilogue(call_, rows_, tile.rules, result);
      }
    }
  }

 private:
  [[nodiscard]] Matrix out_of(const ForwardTile& tile) const {
    return gemms_.over_keys(tile.out, problem_.value_dim);
  }

  /// The first key tile from number `first` on that is not fully masked.
  [[nodiscard]] Range seen_from(int first) {
    for (; (first = sparse_.next(first)) * kTile < block_.keys.end; ++first) {
      if (any_sees(tiles_, count_, block_.key_tile(first))) return block_.key_tile(first);
    }
    return {};
  }

  void start(ForwardTile& tile, QueryTile queries, const ForwardTileBuffers& memory) const {
    tile = {memory, {call_, rows_, queries}};
    const Rows q = rows_.like_q(call_.operands.q, queries);
    if (rows_.few()) {
      tile.q = few::pack(q, tile.q);
      clear(out_of(tile), q.count());
      tile.started = true;
    } else {
      const Magnitudes seen = gemms_.pack_panel(q, buffers_.staging, tile.q);
      if (gemms_.pairs()) check_queries(rows_, seen, problem_.score.scale);
    }
    for (int lane = 0; lane < q.count(); lane += kLanes) {
      store(tile.stats.maximum + lane, splat(-kInfinity));
      store(tile.stats.max_score + lane, splat(-kInfinity));
      store(tile.stats.sum + lane, Floats{});
      store(tile.stats.rounded_sum + lane, Floats{});
    }
  }

  /// Queues prefetches of what is needed after `keys`.
  [[gnu::noinline]] void prefetch_next(Range keys, Range following) {
    const int key_tiles =
        1 + (following.empty() ? 0 : ceil_div(block_.keys.end - following.begin, kTile));
    rows_.fetch_keys(prefetcher_, following);
    own_outputs_.step(task_.partial == nullptr ? count_ : 0, key_tiles, [&](int tile) {
      prefetcher_.add(rows_.like_out(call_.operands.out, tiles_[tile].rules.queries()));
      rows_.fetch_saved(prefetcher_, tiles_[tile].rules.queries());
    });
    if (next_ != nullptr) {
      const BlockRows next(call_, *next_);
      next_inputs_.step(next_->tiles, key_tiles, [&](int tile) {
        prefetcher_.add(next.like_q(call_.operands.q, next.tile(tile)));
      });
      if (following.empty()) next.fetch_keys(prefetcher_, next_->first_key_tile());
    }
    const int lanes = tiles_[0].rules.lanes();
    const int vectors = gemms_.pairs() ? ceil_div(lanes, kLanes) : 0;
    const int each = overlaps()
                         ? vectors * (keys.size() / 16)
                         : vectors + gemms_.steps_in(lanes * (keys.size() + problem_.value_dim));
    prefetcher_.pace(count_ * each);
  }

  void attend(Range all_keys) const {
    gemms_.pack_along(rows_.k(all_keys), buffers_.k);
    if (gemms_.pairs() && (problem_.training || problem_.keeps_residual)) {
      check_values(rows_, gemms_.pack_over_keys<true>(rows_.v(all_keys), v_));
    } else {
      gemms_.pack_over_keys(rows_.v(all_keys), v_);
    }
    if constexpr (kHasPairs) {
      if (overlaps()) return attend_overlapped(all_keys);
    }
    for (int index = 0; index < count_; ++index) {
      ForwardTile& tile = tiles_[index];
      const Range keys = tile.rules.visible(all_keys);
      if (keys.empty()) continue;
      const TileShape shape = tile.rules.shape(keys);
      gemms_.dot_for_scores(buffers_.k, tile.q, problem_, shape, buffers_.scores, rows_.is_long());
      softmax(tile, keys, buffers_.scores, nullptr);
      gemms_.add_over_keys(buffers_.scores, v_, problem_.value_dim, shape, out_of(tile),
                           std::exchange(tile.started, true));
    }
  }

  /// Only where the GEMMs dominate: with few keys, or with dropout, overlapping is slower.
  [[nodiscard]] bool may_overlap() const {
    return gemms_.amx() && block_.sequence->k_rows > 4 * kTile && !problem_.dropout;
  }
  [[nodiscard]] bool overlaps() const { return may_overlap() && count_ > 2; }

  /// FlashAttention-3's overlap of softmax and GEMMs, across query tiles. During one tile's
  /// softmax, AMX runs the previous tile's P V and then the next tile's K Q^T, which share a score
  /// buffer.
  [[gnu::noinline]] void attend_overlapped(Range all_keys) const {
    ForwardTile* tiles[kMaxTiles];
    Range keys[kMaxTiles];
    int count = 0;
    for (int index = 0; index < count_; ++index) {
      tiles[count] = &tiles_[index];
      keys[count] = tiles_[index].rules.visible(all_keys);
      if (!keys[count].empty()) ++count;
    }
    amx::Queue queue;
    const TileGemms deferred = gemms_.queuing_in(queue);
    const Matrix scores[] = {buffers_.scores, buffers_.other_scores};
    for (int now = -1; now <= count; ++now) {
      if (const int before = now - 1; before >= 0) {
        ForwardTile& tile = *tiles[before];
        deferred.add_over_keys(scores[before % 2], v_, problem_.value_dim,
                               tile.rules.shape(keys[before]), out_of(tile),
                               std::exchange(tile.started, true));
      }
      if (const int after = now + 1; after < count) {
        const ForwardTile& tile = *tiles[after];
        deferred.dot(buffers_.k, tile.q, problem_.head_dim, tile.rules.shape(keys[after]),
                     scores[after % 2]);
      }
      if (0 <= now && now < count) softmax(*tiles[now], keys[now], scores[now % 2], &queue);
      queue.complete();
    }
  }

  /// The keys that follow, in this task or the next.
  [[nodiscard]] few::HeadRows keys_ahead(Range following) const {
    if (!following.empty() || next_ == nullptr) return {rows_.k(following), block_.kv_heads};
    return {BlockRows(call_, *next_).k(next_->first_key_tile()), next_->kv_heads};
  }

  void attend_few(ForwardTile& tile, Range keys, Range following) const {
    few::HeadRows values(rows_.v(keys), block_.kv_heads);
    few::dot(rows_, {rows_.k(keys), block_.kv_heads}, tile.q, buffers_.scores, buffers_.staging,
             values);
    softmax(tile, keys, buffers_.scores, nullptr);
    few::HeadRows ahead = keys_ahead(following);
    few::add_values(rows_, values, buffers_.scores, out_of(tile), buffers_.staging, ahead);
  }

  /// From a tile of q . k to unnormalised probabilities. It rescales O if a row maximum moves.
  template <class Queue>
  [[gnu::noinline]] void softmax(ForwardTile& tile, Range keys, Matrix scores, Queue queue) const {
    const TileShape shape = tile.rules.shape(keys);
    tile.rules.score(scores, keys);

    const float to_log2 = tile.rules.unit() * kLog2E;
    alignas(Floats) float factors[kTile];
    if (update_maximum(scores, shape, to_log2, tile.stats, factors) && tile.started) {
      gemms_.rescale(out_of(tile), shape.lanes, problem_.value_dim, factors);
    }
    RowStats stats = tile.stats;
    stats.maximum = leading_.refine(tile.rules, keys, scores, stats.maximum);
    const auto to_probs = [&](const auto& kept) {
      if (gemms_.pairs()) {
        exponentiate<kHasPairs>(scores, shape, to_log2, stats, kept, prefetcher_, queue);
      } else {
        exponentiate<false>(scores, shape, to_log2, stats, kept, prefetcher_, nullptr);
      }
    };
    if (problem_.dropout) {
      to_probs(tile.rules.kept(*problem_.dropout, keys));
    } else {
      to_probs(AllSet{});
    }
    if (call_.prob_scale != 1) scale_probs(scores, shape, gemms_.pairs(), call_.prob_scale);
  }

  void copy(const Partial& from, const Partial& to, int lanes) const {
    for (const auto member :
         {&RowStats::maximum, &RowStats::sum, &RowStats::rounded_sum, &RowStats::max_score}) {
      std::memcpy(to.stats.*member, from.stats.*member, round_up(lanes, kLanes) * sizeof(float));
    }
    for (int lane = 0; lane < lanes; ++lane) {
      std::memcpy(to.out[lane], from.out[lane],
                  round_up(problem_.value_dim, kLanes) * sizeof(float));
    }
  }

  const Call& call_;
  const ForwardTask& task_;
  const Problem& problem_ = call_.problem;
  const Block& block_ = task_.block;
  const Block* next_;
  Prefetcher& prefetcher_;
  ForwardTile* tiles_;
  KeyBuffers buffers_;
  BlockRows rows_{call_, block_};
  LeadingScores leading_{call_, rows_};
  SparseKeys sparse_{call_, block_};
  TileGemms gemms_{rows_.gemm_kind(), prefetcher_, buffers_.staging};
  Matrix v_ = gemms_.over_keys(buffers_.v, problem_.value_dim);
  int count_ = 0;  ///< Of `tiles_`.
  PrefetchSpread own_outputs_;
  PrefetchSpread next_inputs_;
};

}  // namespace rapt::cpu::RAPT_ISA
