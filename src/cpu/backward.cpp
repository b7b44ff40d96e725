// Schedules a backward pass on threads.
//
// A reduction is the key heads whose blocks add to the same float32 sums: a single one, or all that
// share the gradient of a bias. A thread normally takes whole reductions. One that would leave
// other threads idle is split, and its blocks run in parallel under hand_off.hpp. Both ways add in
// the same order, so they give the same bits.
#include <algorithm>
#include <array>
#include <functional>
#include <list>

#include "cpu/batch.hpp"
#include "cpu/chosen.hpp"
#include "cpu/rows.hpp"
#include "cpu/scratch.hpp"
#include "cpu/sparse_keys.hpp"

namespace rapt::cpu {
namespace {

struct KeyHead {
  const Sequence* sequence = nullptr;
  int kv_head = 0;
};

struct Reduction {
  std::span<const KeyHead> heads;
  const BiasSums* dbias = nullptr;
  double cost = 0;
};

/// Cuts reductions into tasks, and runs them.
class Schedule {
 public:
  /// Unless `may_split` is set, each reduction stays on one thread.
  Schedule(const BackwardCall& call, int threads, std::span<Reduction> reductions, bool may_split)
      : call_(call), threads_(threads) {
    const std::size_t whole =
        may_split && threads > 1 ? move_split_to_end(reductions) : reductions.size();
    add_whole(reductions.first(whole));
    add_split(reductions.subspan(whole));
  }

  void run() const {
    const Scratch scratch(threads_, floats_for<BackwardKeyBuffers>(problem_) +
                                        max_tiles_ * floats_for<BackwardTileBuffers>(problem_));
    const Scratch own_sums(threads_, own_key_tiles_ * tile_sums_);
    const auto kernel = dispatch([]<Isa isa> { return &run_backward<isa>; });
    parallel_for(std::ssize(runs_), threads_, [&](i64 index, int thread) {
      const auto [first, count] = runs_[index];
      kernel(call_, &tasks_[first], count, Arena(scratch[thread]), own_sums[thread]);
    });
  }

 private:
  /// Picks the reductions to split: those longer than a thread's share of all the work, and those
  /// of a partial last wave. That is fewer than two for each thread. Returns how many stay whole.
  [[nodiscard]] std::size_t move_split_to_end(std::span<Reduction> reductions) const {
    constexpr double kNegligible = 1.0 / 8;
    double fair = 0;
    for (const Reduction& reduction : reductions) fair += reduction.cost / threads_;
    const auto is_short = [&](const Reduction& reduction) { return reduction.cost <= fair; };
    std::ranges::sort(reductions, {}, [&](auto& x) {
      return std::pair{!is_short(x), x.heads.data()};
    });
    std::size_t whole = std::ranges::count_if(reductions, is_short);
    while (whole % threads_ != 0 && reductions[whole - 1].cost >= kNegligible * fair) --whole;
    return whole;
  }

  /// Adds blocks of up to `block_tiles` query tiles. Returns how many key tiles need sums at once.
  int add_tasks(const Reduction& reduction, i64 block_tiles) {
    int key_tiles = 1;
    for (const auto [sequence, kv_head] : reduction.heads) {
      const Tiling tiling(sequence->q_rows, problem_.group());
      const i64 blocks = max<i64>(ceil_div(tiling.count(), block_tiles), 1);
      if (blocks > 1) key_tiles = max(key_tiles, ceil_div(sequence->k_rows, kTile));
      i64 first = 0;
      for (i64 index = 0; index < blocks; ++index) {
        const auto tiles = static_cast<int>(ceil_div(tiling.count() - first, blocks - index));
        BackwardTask task{Block::of(*sequence, kv_head, tiling, first, tiles), index == 0,
                          index == blocks - 1, reduction.dbias};
        task.block.keys = task.first || task.last ? Range{0, sequence->k_rows}
                                                  : SparseKeys(call_, task.block).span();
        tasks_.push_back(task);
        max_tiles_ = max(max_tiles_, tiles);
        first += tiles;
      }
    }
    return key_tiles;
  }

  void add_whole(std::span<const Reduction> reductions) {
    for (const Run run : runs_of(reductions, threads_, std::mem_fn(&Reduction::cost))) {
      const i64 first = std::ssize(tasks_);
      for (const Reduction& reduction : reductions.subspan(run.first, run.count)) {
        own_key_tiles_ = max(own_key_tiles_, add_tasks(reduction, cache_tiles_));
      }
      runs_.push_back({first, std::ssize(tasks_) - first});
    }
  }

  /// Each task is a run of its own. The reductions are interleaved, so that neighbours seldom wait.
  void add_split(std::span<const Reduction> reductions) {
    constexpr i64 kBlocksPerThread = 16;
    i64 tiles = 0;
    for (const Reduction& reduction : reductions) {
      for (const KeyHead& head : reduction.heads) {
        tiles += Tiling(head.sequence->q_rows, problem_.group()).count();
      }
    }
    const i64 least = tiles >= 4 * i64{threads_} ? 2 : 1;
    const i64 block_tiles = clamp<i64>(tiles / (kBlocksPerThread * threads_), least, cache_tiles_);

    std::vector<std::pair<i64, i64>> order;  // Each task's place in its reduction, and its index.
    for (const Reduction& reduction : reductions) {
      const i64 first = std::ssize(tasks_);
      shared_sums_.emplace_back(1, add_tasks(reduction, block_tiles) * tile_sums_);
      for (i64 index = first; index < std::ssize(tasks_); ++index) {
        BackwardTask& task = tasks_[index];
        const HandOff* before = index == first ? nullptr : &hand_offs_.back();
        task.hand_off = &hand_offs_.emplace_back(before, task.block.keys.tiles(kTile));
        task.shared_sums = shared_sums_.back()[0];
        order.emplace_back(index - first, index);
      }
    }
    std::ranges::sort(order);
    for (const auto& [place, index] : order) runs_.push_back({index, 1});
  }

  const BackwardCall& call_;
  int threads_;
  const Problem& problem_ = call_.problem;
  int cache_tiles_ = tiles_in_cache(floats_for<BackwardTileBuffers>(problem_));
  i64 tile_sums_ = floats_for<KeyGradients>(problem_);
  int max_tiles_ = 0;
  int own_key_tiles_ = 1;
  std::vector<BackwardTask> tasks_;
  std::vector<Run> runs_;
  std::vector<Scratch> shared_sums_;
  std::list<HandOff> hand_offs_;
};

/// Groups the key heads into reductions, and holds the float32 sums of the biases' gradients.
///
/// The key heads along the axes that a bias broadcasts over are the members of one group. If there
/// are too few groups for the threads, the members are dealt out over several copies of the sums,
/// which are added up at the end. A reduction is the members of one group that share a copy.
class Reductions {
 public:
  Reductions(const Batch& batch, const BackwardCall& call) : batch_(batch), call_(call) {
    for (int which = 0; which < 2; ++which) {
      if (!call.gradients.dbias[which].present) continue;
      const Shape& shape = problem_.bias[which]->shape;
      starts_[which] = floats_;
      floats_ += shape.elements();
      summed_[which] = !has_no_effect(shape, problem_, call.operands, call.gradients);
      if (!summed_[which]) continue;
      shared_ = {shared_[0] || shape.outer == 1, shared_[1] || shape.inner == 1,
                 shared_[2] || shape.heads == 1};
      by_key_ &= shape.columns > 1;
    }
    for (int axis = 0; axis < 3; ++axis) (shared_[axis] ? members_ : groups_) *= extents_[axis];
    copies_ = copy_count();
    sums_ = Scratch(copies_, floats_);
  }

  void run() const {
    constexpr i64 kStretch = 1 << 16;
    const i64 stretches = ceil_div(floats_, kStretch);
    parallel_for(copies_ * stretches, batch_.threads, [&](i64 index, int /*thread*/) {
      const i64 first = index % stretches * kStretch;
      std::fill_n(sums_[index / stretches] + first, min(kStretch, floats_ - first), 0.0F);
    });
    std::vector<BiasSums> dbias(copies_);
    for (i64 copy = 0; copy < copies_; ++copy) dbias[copy] = {view(0, copy), view(1, copy)};
    std::vector<KeyHead> heads;
    heads.reserve(groups_ * members_);  // Reductions point into it.
    std::vector<Reduction> reductions;
    for (i64 index = 0; members_ > 0 && index < groups_ * copies_; ++index) {
      const i64 copy = index % copies_;
      const std::size_t first = heads.size();
      double cost = 0;
      for (i64 member = copy; member < members_; member += copies_) {
        heads.push_back(head_of(index / copies_, member));
        cost += cost_of(*heads.back().sequence);
      }
      reductions.push_back({std::span(heads).subspan(first), &dbias[copy], cost});
    }
    Schedule(call_, batch_.threads, reductions, /*may_split=*/by_key_).run();
    for (int which = 0; which < 2; ++which) {
      if (call_.gradients.dbias[which].present) write_out(which);
    }
  }

 private:
  /// The copies take no more memory than float32 copies of q and k would, or a few megabytes.
  [[nodiscard]] i64 copy_count() const {
    constexpr i64 kFixedThreads = 32;
    constexpr i64 kSmall = 1 << 20;
    const i64 wanted = problem_.deterministic ? kFixedThreads : batch_.threads;
    const i64 budget =
        problem_.shape_on(problem_.q, problem_.heads, problem_.head_dim).elements() +
        problem_.shape_on(problem_.k, problem_.kv_heads, problem_.head_dim).elements() + kSmall;
    return max<i64>(
        std::min({ceil_div(wanted, max<i64>(groups_, 1)), budget / max<i64>(floats_, 1), members_}),
        1);
  }

  [[nodiscard]] KeyHead head_of(i64 group, i64 member) const {
    std::array<int, 3> place{};
    for (int axis = 2; axis >= 0; --axis) {
      i64& index = shared_[axis] ? member : group;
      place[axis] = static_cast<int>(index % extents_[axis]);
      index /= extents_[axis];
    }
    // Where no two key heads share sums, the sequences may come in any order.
    const i64 index = i64{place[0]} * problem_.inner + place[1];
    return {members_ == 1 ? batch_.by_size[index] : &batch_.sequences[index], place[2]};
  }

  [[nodiscard]] Strided view(int which, i64 copy) const {
    if (!summed_[which]) return {};
    return contiguous(sums_[copy] + starts_[which], problem_.bias[which]->shape, Scalar::float32);
  }

  void write_out(int which) const {
    const Shape& shape = problem_.bias[which]->shape;
    const Strided& dbias = call_.gradients.dbias[which];
    const auto store_floats = row_kernels().store_floats;
    const int bands = ceil_div(shape.rows, kTile);
    parallel_for(shape.matrices() * bands, batch_.threads, [&](i64 index, int /*thread*/) {
      const i64 matrix = index / bands;
      const auto [batch, head] = place_of(shape, matrix);
      const int top = static_cast<int>(index % bands) * kTile;
      for (int row = top; row < min(top + kTile, shape.rows); ++row) {
        const i64 first = starts_[which] + (matrix * shape.rows + row) * shape.columns;
        float* total = sums_[0] + first;
        for (i64 copy = 1; copy < copies_; ++copy) {
          std::transform(total, total + shape.columns, sums_[copy] + first, total, std::plus{});
        }
        store_floats(total, Elements::of(dbias, dbias.offset(batch, head, row), shape.columns));
      }
    });
  }

  const Batch& batch_;
  const BackwardCall& call_;
  const Problem& problem_ = call_.problem;
  std::array<int, 3> extents_{problem_.outer, problem_.inner, problem_.kv_heads};
  std::array<bool, 3> shared_{};  ///< Whether a summed bias broadcasts over each of those axes.
  std::array<i64, 2> starts_{};   ///< Of each bias in a copy of the sums.
  std::array<bool, 2> summed_{};  ///< Otherwise a gradient is known to be 0, and stays cleared.
  bool by_key_ = true;            ///< Key tiles have separate sums, so a hand-off can guard them.
  i64 floats_ = 0;                ///< In one copy.
  i64 groups_ = 1;
  i64 members_ = 1;
  i64 copies_ = 1;
  Scratch sums_{0, 0};
};

/// Sums the queries' contributions into a gradient of this shape, which has one value for each
/// head, either of each sequence or of all together.
void sum_terms(const Batch& batch, const std::vector<float>& terms, const Shape& shape,
               const Strided& gradient) {
  const bool shared = shape.outer * shape.inner == 1;
  parallel_for(shape.matrices(), batch.threads, [&](i64 matrix, int /*thread*/) {
    const auto [place, head] = place_of(shape, matrix);
    const i64 own = matrix / shape.heads;
    double sum = 0;
    for (i64 index = own; index < (shared ? batch.call.problem.sequences() : own + 1); ++index) {
      const i64 first = batch.call.row_index(batch.sequences[index], head, 0);
      for (int row = 0; row < batch.sequences[index].q_rows; ++row) sum += terms[first + row];
    }
    const auto total = static_cast<float>(sum);
    row_kernels().store_floats(&total, Elements::of(gradient, gradient.offset(place, head), 1));
  });
}

void write_table(const ScatterSum& sums, const TableSpec& spec, void* gradient) {
  std::vector<float> totals(round_up(i64{spec.elements}, kLine));
  for (int i = 0; i < spec.elements; ++i) totals[i] = sums.total(i);
  row_kernels().store_floats(totals.data(), {gradient, spec.type, 1, spec.elements});
}

}  // namespace

// Out of line, so that no copy of the standard library's waiting code is compiled with the kernels.
void HandOff::acquire(int key_tile) const {
  // It is enough to wait for the nearest block that has the tile, which waited for the others.
  const HandOff* other = before_;
  while (other != nullptr && !other->key_tiles_.contains(key_tile)) other = other->before_;
  if (other == nullptr) return;
  for (int lowest = other->lowest_released_; lowest > key_tile; lowest = other->lowest_released_) {
    other->lowest_released_.wait(lowest);
  }
}

void HandOff::release(int key_tile) {
  lowest_released_ = key_tile;
  lowest_released_.notify_all();
}

namespace {

void run_pass(const Batch& batch, const Call& common, const GradientOperands& gradients) {
  const Problem& problem = batch.call.problem;
  std::vector<float> sink_terms(gradients.dsinks.present ? Call::row_count(problem) : 0);
  std::array<std::vector<float>, kMaxCaptured> captured_terms;
  BackwardCall call{common, gradients, sink_terms.data()};
  for (int tensor = 0; tensor < kMaxCaptured; ++tensor) {
    if (problem.differentiates(tensor)) captured_terms[tensor].resize(Call::row_count(problem));
    call.captured_terms[tensor] = captured_terms[tensor].data();
  }
  std::array<std::vector<u64>, kMaxTables> table_sums;
  for (int table = 0; table < kMaxTables; ++table) {
    const auto& spec = problem.tables[table];
    if (!spec || !spec->gradient) continue;
    table_sums[table].resize(i64{spec->elements} * ScatterSum::words(problem.deterministic));
    call.table_sums[table] = {table_sums[table].data(), problem.deterministic};
  }
  if (problem.chosen) {
    backward_chosen(batch, call);
  } else {
    Reductions(batch, call).run();
  }
  for (int table = 0; table < kMaxTables; ++table) {
    const auto& spec = problem.tables[table];
    if (spec && spec->gradient)
      write_table(call.table_sums[table], *spec, gradients.dtables[table]);
  }
  if (gradients.dsinks.present) {
    sum_terms(batch, sink_terms, {.heads = problem.heads}, gradients.dsinks);
  }
  for (int tensor = 0; tensor < kMaxCaptured; ++tensor) {
    if (!problem.differentiates(tensor)) continue;
    sum_terms(batch, captured_terms[tensor], problem.captured[tensor]->shape,
              gradients.dcaptured[tensor]);
  }
}

}  // namespace

void backward(const Batch& batch, const GradientOperands& gradients) {
  Call call = batch.call;
  run_keeping_subnormals(batch, call, [&](const Call& each) { run_pass(batch, each, gradients); });
}

}  // namespace rapt::cpu
