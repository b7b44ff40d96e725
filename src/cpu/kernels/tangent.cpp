// The kernel of forward mode, for one instruction set. cuda/tangent/rows.cuh derives its
// recurrence. The tiles are those of forward.hpp, and the GEMMs are in float32.
#include "cpu/tangent.hpp"

#include "cpu/kernels/epilogue.hpp"
#include "cpu/kernels/leading_scores.hpp"
#include "cpu/sparse_keys.hpp"

namespace rapt::cpu {
namespace RAPT_ISA {
namespace {

struct TangentTile : TangentTileBuffers {
  TileRules rules;
};

class TangentKernel {
 public:
  TangentKernel(const TangentCall& call, const Block& block, Arena scratch)
      : call_(call), block_(block), buffers_(scratch, problem_) {
    for (int index = 0; index < block.tiles; ++index) {
      TangentTile& tile = tiles_[index];
      tile = {{scratch, problem_}, {call, rows_, rows_.tile(index)}};
      start(tile);
    }
  }

  void run() {
    SparseKeys sparse(call_, block_);
    for (int index = sparse.next(block_.keys.begin / kTile); index * kTile < block_.keys.end;
         index = sparse.next(index + 1)) {
      const Range keys = block_.key_tile(index);
      if (!any_sees(tiles_, block_.tiles, keys)) continue;
      widen_rows(rows_.k(keys), buffers_.k);
      widen_rows(rows_.v(keys), v_);
      if (tangents_.k.present) widen_rows(rows_.like_k(tangents_.k, keys), buffers_.k_tangent);
      if (tangents_.v.present) widen_rows(rows_.like_v(tangents_.v, keys), buffers_.v_tangent);
      for (const TangentTile& tile : std::span(tiles_, block_.tiles)) {
        if (const Range seen = tile.rules.visible(keys); !seen.empty()) attend(tile, seen);
      }
    }
    for (const TangentTile& tile : std::span(tiles_, block_.tiles)) finish(tile);
  }

 private:
  [[nodiscard]] Matrix out_of(const TangentTile& tile) const {
    return gemms_.over_keys(tile.out, problem_.value_dim);
  }

  void start(const TangentTile& tile) const {
    const auto pack = [&](const Strided& q, Matrix to) {
      if (!q.present) return;
      std::ignore = gemms_.pack_panel(rows_.like_q(q, tile.rules.queries()), buffers_.staging, to);
    };
    pack(call_.operands.q, tile.q);
    pack(tangents_.q, tile.q_tangent);
    for (const Matrix sums : {out_of(tile), tile.out_tangent}) clear(sums, kTile);
    for (int lane = 0; lane < kTile; lane += kLanes) {
      for (float* each : {tile.stats.maximum, tile.stats.max_score})
        store(each + lane, splat(-kInfinity));
      for (float* each : {tile.stats.sum, tile.stats.rounded_sum, tile.weighted, tile.mean})
        store(each + lane, Floats{});
    }
  }

  void attend(const TangentTile& tile, Range keys) {
    const TileShape shape = tile.rules.shape(keys);
    const Matrix probs = buffers_.scores;
    const Matrix moved = buffers_.score_tangents;
    gemms_.dot_for_scores(buffers_.k, tile.q, problem_, shape, probs, rows_.is_long());
    tile.rules.score(probs, keys, &buffers_.derivatives);
    differentiate_scores(tile, keys);

    const float to_log2 = tile.rules.unit() * kLog2E;
    alignas(Floats) float factors[kTile];
    if (update_maximum(probs, shape, to_log2, tile.stats, factors)) {
      for (const Matrix sums : {out_of(tile), tile.out_tangent})
        gemms_.rescale(sums, shape.lanes, problem_.value_dim, factors);
    }
    RowStats stats = tile.stats;
    stats.maximum = leading_.refine(tile.rules, keys, probs, stats.maximum);
    exponentiate<false>(probs, shape, to_log2, stats, AllSet{}, prefetcher_, nullptr);
    if (call_.moves_scores) update_means(tile, shape, factors);

    update(probs, shape.keys, shape.lanes,
           [this](Floats prob, int /*key*/, int /*lane*/) { return prob * headroom_; });
    if (problem_.dropout) {
      tile.rules.kept(*problem_.dropout, keys).fill_unset(probs, shape.keys, shape.lanes, 0);
    }
    const auto add = [&](Matrix left, Matrix right, Matrix sums) {
      gemms_.add_over_keys(left, right, problem_.value_dim, shape, sums, true);
    };
    add(probs, v_, out_of(tile));
    if (tangents_.v.present) add(probs, buffers_.v_tangent, tile.out_tangent);
    if (!call_.moves_scores) return;
    update(moved, shape.keys, shape.lanes, [&](Floats tangent, int key, int lane) {
      return load(probs[key] + lane) * (tangent - load(tile.mean + lane));
    });
    add(moved, v_, tile.out_tangent);
  }

  /// Fills `score_tangents` by the chain rule, from the derivatives that `TileRules::score` left.
  void differentiate_scores(const TangentTile& tile, Range keys) const {
    const ScoreProgram& program = problem_.program;
    const ScoreDerivatives& derivatives = buffers_.derivatives;
    const TileShape shape = tile.rules.shape(keys);
    const Matrix moved = buffers_.score_tangents;
    const auto change = [&](auto function) { update(moved, shape.keys, shape.lanes, function); };
    const auto chain = [&](const ScoreFunction& function, Matrix factors) {
      if (function.has_unit_derivative()) return;
      change([=](Floats tangent, int key, int lane) {
        return tangent == 0 ? tangent : tangent * load(factors[key] + lane);
      });
    };
    const auto add_dot = [&](Matrix k, Matrix q) {
      const Matrix dots = buffers_.other_scores;
      gemms_.dot(k, q, problem_.head_dim, shape, dots);
      change([=, scale = problem_.score.scale](Floats tangent, int key, int lane) {
        return tangent + load(dots[key] + lane) * scale;
      });
    };

    if (!call_.moves_scores) return;
    clear(moved, kTile);
    if (tangents_.q.present) add_dot(buffers_.k, tile.q_tangent);
    if (tangents_.k.present) add_dot(buffers_.k_tangent, tile.q);
    chain(program.before_bias, derivatives.by_score[0]);
    for (const Strided& bias : tangents_.bias) {
      if (bias.present) tile.rules.add_bias(moved, 1, keys, bias);
    }
    chain(program.after_bias, derivatives.by_score[1]);

    for (int tensor = 0; tensor < kMaxCaptured; ++tensor) {
      if (!program.after_bias.captures(tensor) || !problem_.differentiates(tensor)) continue;
      const Strided& captured = tangents_.captured[tensor];
      alignas(Floats) float by_lane[kTile] = {};
      tile.rules.for_each_query([&](Query query) {
        by_lane[query.lane] =
            element_of(captured, captured.offset(rows_.sequence().batch, query.head));
      });
      change([&](Floats tangent, int key, int lane) {
        return tangent + load(derivatives.by_captured[tensor][key] + lane) * load(by_lane + lane);
      });
    }
    for (int i = 0; i < program.lookup_count; ++i) {
      const int index = program.lookups[i].table;
      const Strided table{.data = const_cast<void*>(tangents_.tables[index]),
                          .type = problem_.tables[index]->type};
      for (int key = 0; key < shape.keys; ++key) {
        for (int lane = 0; lane < shape.lanes; ++lane) {
          moved[key][lane] += derivatives.by_lookup[i][key][lane] *
                              element_of(table, read<int>(derivatives.elements[i][key] + lane));
        }
      }
    }
  }

  /// Takes the tile into each row's mean, and centres the earlier tiles on that. `factors` are
  /// those by which the softmax has rescaled the rows.
  void update_means(const TangentTile& tile, TileShape shape, const float* factors) const {
    const Matrix moved = buffers_.score_tangents;
    alignas(Floats) float changes[kTile];
    for (int lane = 0; lane < shape.lanes; lane += kLanes) {
      Floats own{};
      for (int key = 0; key < shape.keys; ++key) {
        // The tangent of a masked score may be anything.
        const Floats prob = load(buffers_.scores[key] + lane);
        const Floats tangent = prob == 0 ? prob : load(moved[key] + lane);
        store(moved[key] + lane, tangent);
        own += prob * tangent;
      }
      const Floats weighted = load(tile.weighted + lane) * load(factors + lane) + own;
      const Floats sum = load(tile.stats.sum + lane);
      const Floats mean = sum == 0 ? sum : weighted / sum;
      store(changes + lane, mean - load(tile.mean + lane));
      store(tile.weighted + lane, weighted);
      store(tile.mean + lane, mean);
    }
    for (int lane = 0; lane < shape.lanes; ++lane) recentre(tile, lane, changes[lane], 1);
  }

  /// Follows a change of a row's mean, and multiplies the row's tangent by `factor`.
  void recentre(const TangentTile& tile, int lane, float change, float factor) const {
    const float* const out = out_of(tile)[lane];
    float* const tangent = tile.out_tangent[lane];
    for (int column = 0; column < problem_.value_dim; column += kLanes) {
      const Floats centred = load(tangent + column) - load(out + column) * change;
      store(tangent + column, factor == 0 ? Floats{} : centred * factor);
    }
  }

  void finish(const TangentTile& tile) const {
    tile.rules.for_each_query([&](Query query) {
      const auto at_head = [&](const Strided& tensor, float otherwise) {
        return tensor.present ? element_of(tensor, query.head * tensor.head) : otherwise;
      };
      const float sum = tile.stats.sum[query.lane];
      const float mean = tile.mean[query.lane];
      SavedRow row{sum == 0 ? 0 : tile.stats.maximum[query.lane], sum == 0 ? 0 : 1 / sum, 0};
      float change = 0;
      if (const float sink = at_head(call_.operands.sinks, -kInfinity); sink != -kInfinity) {
        add_sink(row, sum, tile.rules.unit(), sink);
        change = row.sink_probability * (at_head(tangents_.sinks, 0) - mean);
      }
      recentre(tile, query.lane, change, row.inverse_sum * tile.rules.value_scale() / headroom_);
      const Strided& lse = tangents_.lse;
      if (lse.present) *lse.at<float>(rows_.start_of(lse, query)) = mean + change;
    });
    store_rows(tile.out_tangent, 1, rows_.like_out(tangents_.out, tile.rules.queries()));
  }

  const TangentCall& call_;
  const Problem& problem_ = call_.problem;
  const Operands& tangents_ = call_.tangents;
  const Block& block_;
  TangentKeyBuffers buffers_;
  BlockRows rows_{call_, block_};
  LeadingScores leading_{call_, rows_};
  Prefetcher prefetcher_;
  TileGemms gemms_{GemmKind::floats, prefetcher_, buffers_.staging};
  Matrix v_ = gemms_.over_keys(buffers_.v, problem_.value_dim);
  /// A power of two that brings a row's sum of P, each at most 8, under 1. A sum of values then
  /// overflows only if their mean does.
  float headroom_ = __builtin_ldexpf(0.125F, __builtin_clz(block_.sequence->k_rows | 1) - 32);
  TangentTile tiles_[kMaxBlockTiles];
};

}  // namespace
}  // namespace RAPT_ISA

template <>
void run_tangent<RAPT_ISA::kIsa>(const TangentCall& call, const Block& block, Arena scratch) {
  RAPT_ISA::TangentKernel(call, block, scratch).run();
}

}  // namespace rapt::cpu
