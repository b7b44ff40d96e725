// The kernel of `attention_weights`. A tile of queries keeps its scores for all keys, so one GEMM
// serves the maximum, the sum and the probabilities. That GEMM is always in float32.
#include "cpu/weights.hpp"

#include "cpu/kernels/epilogue.hpp"

namespace rapt::cpu {
namespace RAPT_ISA {
namespace {

/// One head's probabilities for a tile of queries.
class HeadWeights {
 public:
  HeadWeights(const Call& call, const Sequence& sequence, int head, Range rows,
              const WeightsBuffers& buffers)
      : call_(call),
        buffers_(buffers),
        block_{.sequence = &sequence, .kv_head = head / call.problem.group()},
        rules_(call, rows_, {{head, head + 1}, rows}) {}

  void add_to_sums() {
    find_scores();
    for_each_visible([&](Range keys, Matrix tile) {
      const auto to_probs = [&](const auto& kept) {
        exponentiate<false>(tile, rules_.shape(keys), rules_.unit() * kLog2E, stats_, kept,
                            prefetcher_, nullptr);
      };
      if (problem_.dropout) return to_probs(rules_.kept(*problem_.dropout, keys));
      to_probs(AllSet{});
    });

    alignas(Floats) float factors[kTile] = {};
    rules_.for_each_query([&](Query query) { factors[query.lane] = factor_of(query); });
    for_each_visible([&](Range keys, Matrix tile) {
      update(buffers_.sums.from_row(keys.begin), keys.size(), rules_.lanes(),
             [&](Floats sum, int key, int lane) {
               return sum + load(tile[key] + lane) * load(factors + lane);
             });
    });
  }

 private:
  /// Calls `body(keys, their scores)` for each tile that is not fully masked.
  void for_each_visible(auto body) const {
    const Range tiles = block_.sequence->keys_of_any(rules_.queries().rows).tiles(kTile);
    for (int index = tiles.begin; index < tiles.end; ++index) {
      const Range keys = rules_.visible({index * kTile, (index + 1) * kTile});
      if (!keys.empty()) body(keys, buffers_.scores.from_row(keys.begin));
    }
  }

  /// And each query's maximum.
  void find_scores() {
    const TileGemms gemms(GemmKind::floats, prefetcher_, buffers_.staging);
    const Rows q = rows_.like_q(call_.operands.q, rules_.queries());
    static_cast<void>(gemms.pack_panel(q, buffers_.staging, buffers_.q));
    for (int lane = 0; lane < rules_.lanes(); lane += kLanes) {
      store(stats_.maximum + lane, splat(-kInfinity));
      store(stats_.sum + lane, Floats{});
    }
    for_each_visible([&](Range keys, Matrix tile) {
      gemms.pack_along(rows_.k(keys), buffers_.k);
      dot(keys, tile);
      rules_.score(tile, keys);
      for (int lane = 0; lane < rules_.lanes(); lane += kLanes) {
        const Floats top = column_maximum(tile, keys.size(), lane);
        store(stats_.maximum + lane, lanewise_max(top, load(stats_.maximum + lane)));
      }
    });
  }

  /// A float32 weight shows the whole rounding error of its score, which an output averages over
  /// the keys. So its dot product is summed in segments, which about halves that error.
  void dot(Range keys, Matrix tile) {
    const int segment = problem_.type == Scalar::float32 ? 16 : problem_.head_dim;
    for (int first = 0; first < problem_.head_dim; first += segment) {
      multiply_strips<false>({.a = as_is(buffers_.k.from_column(first)),
                              .b = buffers_.q.from_row(first),
                              .c = tile,
                              .rows = keys.size(),
                              .columns = rules_.lanes(),
                              .depth = min(segment, problem_.head_dim - first),
                              .add = first > 0,
                              .prefetcher = &prefetcher_});
    }
  }

  /// What turns a query's exponentials into its weights.
  [[nodiscard]] float factor_of(Query query) const {
    const float sum = stats_.sum[query.lane];
    if (sum == 0) return 0;
    SavedRow row{stats_.maximum[query.lane], 1 / sum, 0};
    if (problem_.has_sinks) {
      const Strided& sinks = call_.operands.sinks;
      add_sink(row, sum, rules_.unit(), element_of(sinks, query.head * sinks.head));
    }
    return row.inverse_sum * rules_.value_scale();
  }

  const Call& call_;
  const Problem& problem_ = call_.problem;
  const WeightsBuffers& buffers_;
  RowStats stats_ = buffers_.stats;
  Block block_;
  BlockRows rows_{call_, block_};
  TileRules rules_;
  Prefetcher prefetcher_;
};

}  // namespace
}  // namespace RAPT_ISA

template <>
void write_weights<RAPT_ISA::kIsa>(const Call& call, const WeightsCall& weights,
                                   const WeightsTask& task, const WeightsBuffers& buffers) {
  using namespace RAPT_ISA;
  const int columns = weights.shape.columns;
  const int heads = weights.heads_each();
  const Range used = task.rows.intersect({0, task.sequence.q_rows});
  const int lanes = used.empty() ? 0 : used.size();
  clear(buffers.sums, columns);
  for (int head = task.matrix * heads; lanes > 0 && head < (task.matrix + 1) * heads; ++head) {
    HeadWeights(call, task.sequence, head, used, buffers).add_to_sums();
  }

  const QueryTile tile{{task.matrix, task.matrix + 1}, task.rows};
  for (int key = 0; key < columns; key += kTile) {
    const int keys = min(kTile, columns - key);
    transpose(buffers.sums.from_row(key), keys, lanes, buffers.by_query);
    clear(buffers.by_query.from_row(lanes), task.rows.size() - lanes);
    store_rows(buffers.by_query, 1 / static_cast<float>(heads),
               {weights.weights, task.sequence.batch, tile, 0, keys, key});
  }
}

}  // namespace rapt::cpu
