// Shares a backward pass among threads, with no atomics and no locks.
//
// A task is normally one key head of one sequence, and computes all its gradients in five products.
// When there are too few of those for the threads, dq and (dk, dv) become separate, smaller tasks,
// at seven products in all. Both ways add in the same order, so they give the same bits.
#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/batch.hpp"

namespace rapt::cpu {
namespace {

constexpr double kCostOfSeparating = 1.5;
constexpr int kTasksPerThread = 4;

BackwardTask whole_head(const Problem& problem, const Sequence& sequence, int kv_head) {
  const i64 tiles = Tiling(sequence.q_rows, problem.group()).count();
  return {{&sequence, kv_head, 0, tiles, {0, sequence.k_rows}}};
}

void store(const float* from, int count, const Strided& to, i64 offset, i64 stride) {
  dispatch([&]<Isa isa> { store_floats<isa>(from, count, to, offset, stride); });
}

/// Runs tasks, each in the scratch memory of its thread.
class Runner {
 public:
  Runner(const BackwardCall& call, int threads, int most_keys)
      : call_(call),
        scratch_(threads, floats_for<BackwardKeyBuffers>(call.problem) +
                              call.block_tiles * floats_for<BackwardTileBuffers>(call.problem) +
                              floats_for<KeyGradients>(call.problem, most_keys)),
        kernel_(dispatch([]<Isa isa> { return &run_backward<isa>; })) {}

  void operator()(const BackwardTask& task, int thread, const BiasSums& dbias = {}) const {
    kernel_(call_, task, dbias, Arena(scratch_[thread]));
  }

 private:
  const BackwardCall& call_;
  Scratch scratch_;
  decltype(&run_backward<Isa::generic>) kernel_;
};

int most_keys(const Batch& batch) {
  int most = 0;
  for (const Sequence* sequence : batch.by_size()) most = greater(most, sequence->k_rows);
  return most;
}

/// Whether whole heads would leave threads idle for longer than separate tasks take.
bool should_separate(const Batch& batch) {
  const Problem& problem = batch.call().problem;
  double total = 0;
  for (const Sequence* sequence : batch.by_size()) total += area_of(*sequence) * problem.kv_heads;
  if (total == 0) return false;
  const double heads = static_cast<double>(problem.sequences()) * problem.kv_heads;
  const double rounds = std::ceil(heads / batch.threads());
  const double whole = greater(area_of(*batch.by_size().front()), rounds * total / heads);
  return whole > kCostOfSeparating * total / batch.threads();
}

void run_whole_heads(const Batch& batch, const BackwardCall& call) {
  const Problem& problem = call.problem;
  const Runner run(call, batch.threads(), most_keys(batch));
  parallel_for(
      i64{problem.sequences()} * problem.kv_heads, batch.threads(), [&](i64 index, int thread) {
        const Sequence& sequence = *batch.by_size()[index / problem.kv_heads];
        run(whole_head(problem, sequence, static_cast<int>(index % problem.kv_heads)), thread);
      });
}

void run_separated(const Batch& batch, const BackwardCall& call) {
  const Problem& problem = call.problem;
  const i64 pieces = ceil_div(i64{kTasksPerThread} * batch.threads(), 2 * problem.kv_heads);
  const auto tiles_in_piece = [&](i64 tiles) {
    return clamped<i64>(tiles / pieces, 1, kMaxBlockTiles);
  };
  std::vector<BackwardTask> tasks;
  for (const Sequence* sequence : batch.by_size()) {
    for (int kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
      const Region whole = whole_head(problem, *sequence, kv_head).region;
      const int keys = static_cast<int>(tiles_in_piece(sequence->k_rows / kTile)) * kTile;
      for (int first = 0; first < sequence->k_rows; first += keys) {
        tasks.push_back({.region = whole, .dq = false});
        tasks.back().region.keys = whole.keys.meet({first, first + keys});
      }
      const i64 tiles = tiles_in_piece(whole.tiles);
      for (i64 end = whole.tiles; end > 0; end -= tiles) {
        const i64 first = greater<i64>(end - tiles, 0);
        tasks.push_back(
            {.region = {sequence, kv_head, first, end - first, whole.keys}, .dkv = false});
      }
    }
  }
  const Runner run(call, batch.threads(), kMaxBlockTiles * kTile);
  parallel_for(std::ssize(tasks), batch.threads(),
               [&](i64 index, int thread) { run(tasks[index], thread); });
}

/// Backward with the gradient of a bias, which heads and sequences may share.
///
/// Those that share one form a chain, and run one after another. If that leaves too few chains,
/// each is dealt out to several copies of the float32 sums, which are added up at the end.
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
    const Runner run(call_, threads, most_keys(batch_));
    parallel_for(chains_ * copies_, threads, [&](i64 index, int thread) {
      const i64 copy = index % copies_;
      const BiasSums dbias{{view(0, copy), view(1, copy)}};
      for (i64 link = copy; link < links_; link += copies_) {
        run(task(index / copies_, link), thread, dbias);
      }
    });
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

  [[nodiscard]] BackwardTask task(i64 chain, i64 link) const {
    std::array<int, 3> place{};
    for (int axis = 2; axis >= 0; --axis) {
      i64& index = shared_[axis] ? link : chain;
      place[axis] = static_cast<int>(index % extents_[axis]);
      index /= extents_[axis];
    }
    return whole_head(problem_, batch_[i64{place[0]} * problem_.inner + place[1]], place[2]);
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
    parallel_for(shape.matrices(), batch_.threads(), [&](i64 matrix, int /*thread*/) {
      const auto [batch, head] = place_of(shape, matrix);
      for (int row = 0; row < shape.rows; ++row) {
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
  const BackwardCall call{batch.call(), gradients,
                          tiles_in_cache(floats_for<BackwardTileBuffers>(problem)), sink_terms[0]};
  if (gradients.dbias[0].present || gradients.dbias[1].present) {
    BiasChains(batch, call).run();
  } else if (should_separate(batch)) {
    run_separated(batch, call);
  } else {
    run_whole_heads(batch, call);
  }
  if (gradients.dsinks.present) sum_sink_terms(batch, call);
  batch.clear_unused_queries(gradients.dq, problem.head_dim);
  batch.clear_unused_keys(gradients.dk, problem.head_dim);
  batch.clear_unused_keys(gradients.dv, problem.value_dim);
}

}  // namespace rapt::cpu
