// Shares a backward pass among threads.
//
// The blocks that add to the same float32 sums form a chain: those of one key head, or of all the
// heads and sequences that share the gradient of a bias. A thread normally takes whole chains.
// Those that would leave other threads idle are shared out block by block instead (see baton.hpp).
// Both ways add in the same order, so they give the same bits.
#include <algorithm>
#include <array>
#include <functional>
#include <iterator>

#include "cpu/batch.hpp"
#include "cpu/baton.hpp"

namespace rapt::cpu {
namespace {

struct KeyHead {
  const Sequence* sequence = nullptr;
  int kv_head = 0;
};

/// Consecutive entries of a list of key heads.
struct Chain {
  i64 first = 0;
  i64 count = 0;
  const BiasSums* dbias = nullptr;
  double cost = 0;
};

void store(const float* from, int count, const Strided& to, i64 offset, i64 stride) {
  dispatch([&]<Isa isa> { store_floats<isa>(from, count, to, offset, stride); });
}

class Schedule {
 public:
  /// Unless `may_share` is set, each chain stays on one thread.
  Schedule(const BackwardCall& call, int threads, const std::vector<KeyHead>& heads,
           std::vector<Chain> chains, bool may_share)
      : call_(call),
        problem_(call.problem),
        threads_(threads),
        heads_(heads),
        cache_tiles_(tiles_in_cache(floats_for<BackwardTileBuffers>(problem_))),
        tile_sums_(floats_for<KeyGradients>(problem_)) {
    for (Chain& chain : chains) {
      for (i64 link = 0; link < chain.count; ++link) chain.cost += cost_of(head_of(chain, link));
    }
    const std::vector<Chain> shared = may_share ? take_shared(chains) : std::vector<Chain>{};
    add_whole(chains);
    add_shared(shared);
  }

  void run() const {
    const Scratch scratch(threads_, floats_for<BackwardKeyBuffers>(problem_) +
                                        most_tiles_ * floats_for<BackwardTileBuffers>(problem_));
    const Scratch own_sums(threads_, own_key_tiles_ * tile_sums_);
    const auto kernel = dispatch([]<Isa isa> { return &run_backward<isa>; });
    parallel_for(std::ssize(runs_), threads_, [&](i64 index, int thread) {
      const auto [first, count] = runs_[index];
      kernel(call_, &tasks_[first], count, Arena(scratch[thread]), own_sums[thread]);
    });
  }

 private:
  /// Consecutive tasks for one thread.
  struct Run {
    i64 first = 0;
    i64 count = 0;
  };

  [[nodiscard]] const KeyHead& head_of(const Chain& chain, i64 link) const {
    return heads_[chain.first + link];
  }
  [[nodiscard]] Tiling tiling_of(const KeyHead& head) const {
    return {head.sequence->q_rows, problem_.group()};
  }
  [[nodiscard]] static double cost_of(const KeyHead& head) {
    return (head.sequence->q_rows + double{kLine}) * (head.sequence->k_rows + kLine);
  }

  /// Removes the chains that are longer than a thread's share, and those of an unfilled last round.
  /// That is fewer than two for each thread.
  std::vector<Chain> take_shared(std::vector<Chain>& chains) const {
    constexpr double kNegligible = 1.0 / 8;
    if (threads_ == 1) return {};
    double share = 0;
    for (const Chain& chain : chains) share += chain.cost / threads_;
    const auto is_long = [&](const Chain& chain) { return chain.cost > share; };
    std::vector<Chain> shared;
    std::ranges::copy_if(chains, std::back_inserter(shared), is_long);
    std::erase_if(chains, is_long);
    while (chains.size() % threads_ != 0 && chains.back().cost >= kNegligible * share) {
      shared.push_back(chains.back());
      chains.pop_back();
    }
    return shared;
  }

  /// In blocks of at most `block_tiles`. Returns how many key tiles need sums at once.
  int add_tasks(const Chain& chain, i64 block_tiles) {
    int key_tiles = 1;
    for (i64 link = 0; link < chain.count; ++link) {
      const auto [sequence, kv_head] = head_of(chain, link);
      const Tiling tiling = tiling_of(head_of(chain, link));
      const i64 blocks = greater<i64>(ceil_div(tiling.count(), block_tiles), 1);
      if (blocks > 1) key_tiles = greater(key_tiles, ceil_div(sequence->k_rows, kTile));
      i64 first = 0;
      for (i64 index = 0; index < blocks; ++index) {
        const auto tiles = static_cast<int>(ceil_div(tiling.count() - first, blocks - index));
        BackwardTask task{Block::of(*sequence, kv_head, tiling, first, tiles), index == 0,
                          index == blocks - 1, chain.dbias};
        if (task.first || task.last) task.block.keys = {0, sequence->k_rows};
        tasks_.push_back(task);
        most_tiles_ = greater(most_tiles_, tiles);
        first += tiles;
      }
    }
    return key_tiles;
  }

  void add_whole(const std::vector<Chain>& chains) {
    const std::vector<i64> starts =
        runs_of(std::ssize(chains), threads_, [&](i64 index) { return chains[index].cost; });
    for (std::size_t run = 1; run < starts.size(); ++run) {
      const i64 first = std::ssize(tasks_);
      for (i64 index = starts[run - 1]; index < starts[run]; ++index) {
        own_key_tiles_ = greater(own_key_tiles_, add_tasks(chains[index], cache_tiles_));
      }
      runs_.push_back({first, std::ssize(tasks_) - first});
    }
  }

  /// Each task is a run. They are dealt from the chains in turn, so that neighbours seldom wait.
  void add_shared(const std::vector<Chain>& chains) {
    constexpr i64 kBlocksPerThread = 16;
    i64 tiles = 0;
    for (const Chain& chain : chains) {
      for (i64 link = 0; link < chain.count; ++link) {
        tiles += tiling_of(head_of(chain, link)).count();
      }
    }
    const i64 least = tiles >= 4 * i64{threads_} ? 2 : 1;
    const i64 block_tiles =
        clamped<i64>(tiles / (kBlocksPerThread * threads_), least, cache_tiles_);

    const i64 first_shared = std::ssize(tasks_);
    std::vector<Run> spans;
    for (const Chain& chain : chains) {
      const i64 first = std::ssize(tasks_);
      shared_sums_.emplace_back(1, add_tasks(chain, block_tiles) * tile_sums_);
      spans.push_back({first, std::ssize(tasks_) - first});
    }
    batons_ = std::vector<Baton>(tasks_.size() - first_shared);
    for (i64 step = 0, left = std::ssize(batons_); left > 0; ++step) {
      for (std::size_t chain = 0; chain < spans.size(); ++chain) {
        if (step >= spans[chain].count) continue;
        const i64 index = spans[chain].first + step;
        BackwardTask& task = tasks_[index];
        task.shared_sums = shared_sums_[chain][0];
        task.baton = &batons_[index - first_shared];
        task.baton->start(step == 0 ? nullptr : task.baton - 1, task.block.keys.tiles(kTile));
        runs_.push_back({index, 1});
        --left;
      }
    }
  }

  const BackwardCall& call_;
  const Problem& problem_;
  int threads_;
  const std::vector<KeyHead>& heads_;
  int cache_tiles_;
  i64 tile_sums_;
  int most_tiles_ = 0;
  int own_key_tiles_ = 1;
  std::vector<BackwardTask> tasks_;
  std::vector<Run> runs_;
  std::vector<Scratch> shared_sums_;
  std::vector<Baton> batons_;
};

void run_heads(const Batch& batch, const BackwardCall& call) {
  std::vector<KeyHead> heads;
  std::vector<Chain> chains;
  for (const Sequence* sequence : batch.by_size()) {
    for (int kv_head = 0; kv_head < call.problem.kv_heads; ++kv_head) {
      chains.push_back({std::ssize(heads), 1});
      heads.push_back({sequence, kv_head});
    }
  }
  Schedule(call, batch.threads(), heads, std::move(chains), /*may_share=*/true).run();
}

/// Backward with the gradient of a bias, which heads and sequences may share.
///
/// Those that share one form a chain. If that leaves too few chains, each is dealt out to several
/// copies of the float32 sums, which are added up at the end.
class BiasChains {
 public:
  BiasChains(const Batch& batch, const BackwardCall& call)
      : batch_(batch), call_(call), problem_(call.problem) {
    extents_ = {problem_.outer, problem_.inner, problem_.kv_heads};
    for (int which = 0; which < 2; ++which) {
      if (!call.gradients.dbias[which].present) continue;
      const Shape& shape = shapes_[which] = problem_.bias[which].value_or(BiasSpec{}).shape;
      shared_ = {shared_[0] || shape.outer == 1, shared_[1] || shape.inner == 1,
                 shared_[2] || shape.heads == 1};
      by_key_ &= shape.columns > 1;
      starts_[which] = floats_;
      floats_ += shape.elements();
    }
    for (int axis = 0; axis < 3; ++axis) (shared_[axis] ? links_ : chains_) *= extents_[axis];
    copies_ = copy_count();
    sums_ = Scratch(copies_, floats_);
  }

  void run() const {
    const int threads = batch_.threads();
    constexpr i64 kStretch = 1 << 16;
    const i64 stretches = ceil_div(floats_, kStretch);
    parallel_for(copies_ * stretches, threads, [&](i64 index, int /*thread*/) {
      const i64 first = index % stretches * kStretch;
      std::fill_n(sums_[index / stretches] + first, lesser(kStretch, floats_ - first), 0.0F);
    });
    std::vector<BiasSums> dbias;
    dbias.reserve(copies_);
    for (i64 copy = 0; copy < copies_; ++copy) dbias.push_back({{view(0, copy), view(1, copy)}});
    std::vector<KeyHead> heads;
    std::vector<Chain> chains;
    for (i64 index = 0; index < chains_ * copies_; ++index) {
      const i64 copy = index % copies_;
      const i64 first = std::ssize(heads);
      for (i64 link = copy; link < links_; link += copies_) {
        heads.push_back(head_of(index / copies_, link));
      }
      if (std::ssize(heads) > first) {
        chains.push_back({first, std::ssize(heads) - first, &dbias[copy]});
      }
    }
    Schedule(call_, threads, heads, std::move(chains), by_key_).run();
    for (int which = 0; which < 2; ++which) {
      if (call_.gradients.dbias[which].present) write_out(which);
    }
  }

 private:
  /// The copies take no more memory than float32 copies of q and k would, or a few megabytes.
  [[nodiscard]] i64 copy_count() const {
    constexpr i64 kFixedThreads = 32;
    constexpr i64 kSmall = 1 << 20;
    const i64 wanted = problem_.deterministic ? kFixedThreads : batch_.threads();
    const i64 budget =
        problem_.shape_on(problem_.q, problem_.heads, problem_.head_dim).elements() +
        problem_.shape_on(problem_.k, problem_.kv_heads, problem_.head_dim).elements() + kSmall;
    return greater<i64>(std::min({ceil_div(wanted, greater<i64>(chains_, 1)),
                                  budget / greater<i64>(floats_, 1), links_}),
                        1);
  }

  [[nodiscard]] KeyHead head_of(i64 chain, i64 link) const {
    std::array<int, 3> place{};
    for (int axis = 2; axis >= 0; --axis) {
      i64& index = shared_[axis] ? link : chain;
      place[axis] = static_cast<int>(index % extents_[axis]);
      index /= extents_[axis];
    }
    return {&batch_[i64{place[0]} * problem_.inner + place[1]], place[2]};
  }

  [[nodiscard]] Strided view(int which, i64 copy) const {
    if (!call_.gradients.dbias[which].present) return {};
    const Shape& shape = shapes_[which];
    Strided sums{.data = sums_[copy] + starts_[which], .present = true};
    i64 elements = 1;
    for (const auto& [stride, extent] :
         {std::pair{&sums.column, shape.columns}, std::pair{&sums.row, shape.rows},
          std::pair{&sums.head, shape.heads}, std::pair{&sums.inner, shape.inner},
          std::pair{&sums.outer, shape.outer}}) {
      *stride = extent == 1 ? 0 : elements;
      elements *= extent;
    }
    return sums;
  }

  void write_out(int which) const {
    const Shape& shape = shapes_[which];
    const Strided& dbias = call_.gradients.dbias[which];
    const int bands = ceil_div(shape.rows, kTile);
    parallel_for(shape.matrices() * bands, batch_.threads(), [&](i64 index, int /*thread*/) {
      const i64 matrix = index / bands;
      const auto [batch, head] = place_of(shape, matrix);
      const int top = static_cast<int>(index % bands) * kTile;
      for (int row = top; row < lesser(top + kTile, shape.rows); ++row) {
        const i64 first = starts_[which] + (matrix * shape.rows + row) * shape.columns;
        float* total = sums_[0] + first;
        for (i64 copy = 1; copy < copies_; ++copy) {
          std::transform(total, total + shape.columns, sums_[copy] + first, total, std::plus{});
        }
        store(total, shape.columns, dbias, dbias.offset(batch, head, row), dbias.column);
      }
    });
  }

  const Batch& batch_;
  const BackwardCall& call_;
  const Problem& problem_;
  std::array<int, 3> extents_{};  ///< Outer batch axis, inner batch axis, key heads.
  std::array<bool, 3> shared_{};
  std::array<Shape, 2> shapes_{};
  std::array<i64, 2> starts_{};
  bool by_key_ = true;  ///< Key tiles have separate sums, so that a baton guards them.
  i64 floats_ = 0;
  i64 chains_ = 1;
  i64 links_ = 1;
  i64 copies_ = 1;
  Scratch sums_{0, 0};
};

void sum_sink_terms(const Batch& batch, const BackwardCall& call) {
  const Strided& dsinks = call.gradients.dsinks;
  parallel_for(call.problem.heads, batch.threads(), [&](i64 head, int /*thread*/) {
    double sum = 0;
    for (const Sequence* sequence : batch.by_size()) {
      const i64 first = call.row_index(*sequence, static_cast<int>(head), 0);
      for (int row = 0; row < sequence->q_rows; ++row) sum += call.sink_terms[first + row];
    }
    const auto total = static_cast<float>(sum);
    store(&total, 1, dsinks, head * dsinks.head, 0);
  });
}

}  // namespace

void backward(const Batch& batch, const GradientOperands& gradients) {
  const Problem& problem = batch.call().problem;
  const Scratch sink_terms(1, gradients.dsinks.present ? Call::row_count(problem) : 0);
  const BackwardCall call{batch.call(), gradients, sink_terms[0]};
  if (gradients.dbias[0].present || gradients.dbias[1].present) {
    BiasChains(batch, call).run();
  } else {
    run_heads(batch, call);
  }
  if (gradients.dsinks.present) sum_sink_terms(batch, call);
  batch.clear_unused_queries(gradients.dq, problem.head_dim);
  batch.clear_unused_keys(gradients.dk, problem.head_dim);
  batch.clear_unused_keys(gradients.dv, problem.value_dim);
}

}  // namespace rapt::cpu
