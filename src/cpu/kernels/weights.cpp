// The kernel of `attention_weights`. A tile of queries keeps its scores for all keys, so one GEMM
// serves the maximum, the sum and the probabilities. That GEMM is in float32.
//
// A float32 weight shows the whole rounding error of its score, which grows with the score. So
// large scores are computed again, in float64, and the row's maximum is taken out before they are
// rounded. The scores that have any weight are then small, and so are their errors.
#include "cpu/weights.hpp"

#include <algorithm>

#include "cpu/kernels/epilogue.hpp"
#include "cpu/kernels/leading_scores.hpp"

namespace rapt::cpu {
namespace RAPT_ISA {
namespace {

/// `TileGemms::dot` in float64, less each lane's pivot. `spare` is as large as `keys`.
[[gnu::noinline]] void exact_dots(Matrix keys, Matrix panel, int columns, const double* pivots,
                                  TileShape shape, Matrix spare, Matrix tile) {
  for (int first = 0; first < shape.keys; first += kMinRows) {
    const auto wide_key = [&](int i, int column) { return spare[2 * i] + 2 * column; };
    for (int i = 0; i < kMinRows; ++i) {
      const float* key = keys[min(first + i, shape.keys - 1)];
      for (int column = 0; column < columns; ++column) {
        write<double>(wide_key(i, column), key[column]);
      }
    }
    for (int lane = 0; lane < shape.lanes; lane += kLanes) {
      Doubles sums[2][kMinRows] = {};
      for (int column = 0; column < columns; ++column) {
        interleave<2>([&](int half) {
          const Doubles queries = load_widened(panel[column] + lane + half * kHalfLanes);
          interleave<kMinRows>(
              [&](int i) { sums[half][i] += queries * read<double>(wide_key(i, column)); });
        });
      }
      interleave<2 * kMinRows>([&](int i) {
        const int from = lane + i % 2 * kHalfLanes;
        const Doubles dots = sums[i % 2][i / 2] - read<Doubles>(pivots + from);
        write(tile[first + i / 2] + from, __builtin_convertvector(dots, HalfFloats));
      });
    }
  }
}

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
    const Rows q = rows_.like_q(call_.operands.q, rules_.queries());
    static_cast<void>(gemms_.pack_panel(q, buffers_.staging, buffers_.q));
    const bool is_float32 = problem_.type == Scalar::float32;
    score_by([&](Range keys, Matrix tile) {
      gemms_.dot_for_scores(buffers_.k, buffers_.q, problem_, {keys.size(), rules_.lanes()}, tile);
      if (is_float32) measure(keys, tile);
    });
    if (!is_float32 || !needs_exact_dots()) return;
    choose_pivots();
    score_by([&](Range keys, Matrix tile) {
      exact_dots(buffers_.k, buffers_.q, problem_.head_dim, pivots_, {keys.size(), rules_.lanes()},
                 buffers_.staging, tile);
    });
  }

  /// `dot(keys, tile)` writes q . k, with the keys in their buffer.
  void score_by(auto dot) {
    for (int lane = 0; lane < rules_.lanes(); lane += kLanes) {
      store(stats_.maximum + lane, splat(-kInfinity));
      store(stats_.sum + lane, Floats{});
    }
    for_each_visible([&](Range keys, Matrix tile) {
      gemms_.pack_along(rows_.k(keys), buffers_.k);
      dot(keys, tile);
      rules_.score(tile, keys);
      for (int lane = 0; lane < rules_.lanes(); lane += kLanes) {
        const Floats top = column_maximum(tile, keys.size(), lane);
        store(stats_.maximum + lane, lanewise_max(top, load(stats_.maximum + lane)));
      }
    });
  }

  void measure(Range keys, Matrix dots) {
    measured_keys_ += keys.size();
    for (int lane = 0; lane < rules_.lanes(); lane += kLanes) {
      Floats largest = load(largest_dots_ + lane);
      for (int key = 0; key < keys.size(); ++key) {
        largest = lanewise_max(abs(load(dots[key] + lane)), largest);
      }
      store(largest_dots_ + lane, largest);
    }
  }

  /// A few keys may all have small scores by chance, though their terms are large.
  [[nodiscard]] bool needs_exact_dots() const {
    constexpr float kLargeScore = 6;
    constexpr int kFewKeys = 16;
    const float scale = problem_.score.scale;
    return measured_keys_ <= kFewKeys ||
           std::any_of(largest_dots_, largest_dots_ + rules_.lanes(),
                       [&](float dot) { return max(scale, -scale) * dot > kLargeScore; });
  }

  /// A pivot is the q . k that would give the row's maximum. It stays 0 if shifting q . k does more
  /// than shift the scores, or if the maximum is mostly a bias.
  void choose_pivots() {
    const ScoreProgram& program = problem_.program;
    if (program.is_custom || !program.before_bias.is_identity() ||
        !program.after_bias.has_unit_derivative()) {
      return;
    }
    for (int lane = 0; lane < rules_.lanes(); ++lane) {
      const float pivot = stats_.maximum[lane] * rules_.unit() / problem_.score.scale;
      if (max(pivot, -pivot) < 2 * largest_dots_[lane]) pivots_[lane] = pivot;
    }
  }

  /// What turns a query's exponentials into its weights.
  [[nodiscard]] float factor_of(Query query) const {
    const float sum = stats_.sum[query.lane];
    if (sum == 0) return 0;
    SavedRow row{stats_.maximum[query.lane], 1 / sum, 0};
    if (problem_.has_sinks) {
      const Strided& sinks = call_.operands.sinks;
      const double shift = pivots_[query.lane] * problem_.score.scale;
      add_sink(row, sum, rules_.unit(), element_of(sinks, query.head * sinks.head) - shift);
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
  TileGemms gemms_{GemmKind::floats, prefetcher_, buffers_.staging};
  int measured_keys_ = 0;
  float largest_dots_[kTile] = {};  ///< In magnitude, and with those of masked keys.
  double pivots_[kTile] = {};       ///< What has been subtracted from each query's q . k.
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
