// Schedules the passes of a call in which each query has a list of keys.
//
// To the kernels, a query is a sequence of one row, whose keys are those of its list that it sees,
// and whose tiles have a lane for each head. The queries are taken in waves, which bounds the
// memory. In backward each block leaves its gradients by slot of its list. The threads then divide
// the keys and add those up in the order of the queries, so the sums are the same on every run.
#include "cpu/chosen.hpp"

#include <algorithm>
#include <vector>

#include "cpu/rows.hpp"
#include "cpu/scratch.hpp"

namespace rapt::cpu {
namespace {

/// Consecutive queries, each under one key head.
class Wave {
 public:
  explicit Wave(const Call& call) : call_(call) {}

  [[nodiscard]] i64 queries() const { return std::ssize(queries_); }
  /// Of all lists together. An empty list counts as one.
  [[nodiscard]] i64 key_tiles() const { return key_tiles_; }

  void add(const Sequence& sequence, int kv_head, int row) {
    const std::size_t first = keys_.size();
    add_keys(sequence, kv_head, row);
    const auto count = static_cast<int>(keys_.size() - first);
    Sequence alone = sequence;
    alone.q_start += row;
    alone.q_rows = 1;
    alone.k_rows = count;
    alone.low = -1;
    alone.high = count;
    queries_.push_back({alone, kv_head, row, first});
    key_tiles_ += max(ceil_div(count, kTile), 1);
  }

  void clear() {
    queries_.clear();
    keys_.clear();
    key_tiles_ = 0;
  }

  /// They have up to `tiles` query tiles each, and last until the wave changes.
  [[nodiscard]] std::vector<Block> blocks(int tiles) const {
    const i64 all = Tiling(1, call_.problem.group()).count();
    std::vector<Block> result;
    for (const Query& query : queries_) {
      for (i64 first = 0; first < all; first += tiles) {
        result.push_back({.sequence = &query.sequence,
                          .kv_head = query.kv_head,
                          .tiles = static_cast<int>(min<i64>(tiles, all - first)),
                          .first_tile = first,
                          .keys = {0, query.sequence.k_rows},
                          .chosen = {keys_.data() + query.first_key, query.row}});
      }
    }
    return result;
  }

 private:
  struct Query {
    Sequence sequence;
    int kv_head;
    int row;
    std::size_t first_key;
  };

  void add_keys(const Sequence& sequence, int kv_head, int row) {
    const KeyList list(call_.operands.key_indices, choice_, sequence, kv_head, row);
    const Range seen = sequence.keys_of_any({row, row + 1});
    for (int index = 0; index < choice_.entries; ++index) {
      const int first = chosen_key(list.entry(index), 0, choice_.block, sequence.k_rows);
      if (first < 0) continue;
      const Range keys = seen.intersect({first, first + choice_.block});
      for (int key = keys.begin; key < keys.end; ++key) keys_.push_back(key);
    }
  }

  const Call& call_;
  KeyChoice choice_ = call_.problem.chosen.value_or(KeyChoice{});
  std::vector<Query> queries_;
  std::vector<int> keys_;
  i64 key_tiles_ = 0;
};

/// Calls `run(wave)` until every query has been in one. A wave is full once it has a query and
/// `key_tiles` for each thread.
void for_each_wave(const Batch& batch, i64 key_tiles, const auto& run) {
  Wave wave(batch.call);
  for (const Sequence& sequence : batch.sequences) {
    for (int kv_head = 0; kv_head < batch.call.problem.kv_heads; ++kv_head) {
      for (int row = 0; row < sequence.q_rows; ++row) {
        wave.add(sequence, kv_head, row);
        if (wave.queries() < batch.threads || wave.key_tiles() < key_tiles * batch.threads)
          continue;
        run(wave);
        wave.clear();
      }
    }
  }
  if (wave.queries() > 0) run(wave);
}

/// The float32 sums of a gradient, which start at 0.
class Sums {
 public:
  Sums() = default;
  /// Storing reads whole vectors.
  explicit Sums(const Shape& shape) : shape_(shape), floats_(shape.elements() + kLine) {}

  [[nodiscard]] Strided view() { return contiguous(floats_.data(), shape_, Scalar::float32); }

  void store(const Strided& gradient, int threads) const {
    if (floats_.empty()) return;
    const auto store_floats = row_kernels().store_floats;
    const int bands = ceil_div(shape_.rows, kTile);
    parallel_for(shape_.matrices() * bands, threads, [&](i64 index, int /*thread*/) {
      const i64 matrix = index / bands;
      const auto [batch, head] = place_of(shape_, matrix);
      const int top = static_cast<int>(index % bands) * kTile;
      for (int row = top; row < min(top + kTile, shape_.rows); ++row) {
        store_floats(floats_.data() + (matrix * shape_.rows + row) * shape_.columns,
                     Elements::of(gradient, gradient.offset(batch, head, row), shape_.columns));
      }
    });
  }

 private:
  Shape shape_;
  std::vector<float> floats_;
};

class Backward {
 public:
  Backward(const Batch& batch, const BackwardCall& call) : batch_(batch), call_(call) {
    dk_ = Sums(problem_.shape_on(problem_.k, problem_.kv_heads, problem_.head_dim));
    dk_view_ = dv_view_ = dk_.view();
    if (!sums_key_gradients(problem_, call.gradients)) {
      dv_ = Sums(problem_.shape_on(problem_.k, problem_.kv_heads, problem_.value_dim));
      dv_view_ = dv_.view();
    }
    for (int which = 0; which < 2; ++which) {
      const std::optional<BiasSpec>& bias = problem_.bias[which];
      if (!bias || !bias->gradient) continue;
      dbias_[which] = Sums(bias->shape);
      if (has_no_effect(bias->shape, problem_, call.operands, call.gradients)) continue;
      dbias_views_[which] = dbias_[which].view();
      dscore_rows_ = problem_.heads;
    }
  }

  void run() {
    constexpr i64 kWaveFloats = 1 << 19;  // For each thread.
    const i64 blocks_each = ceil_div(tiling_.count(), block_tiles_);
    for_each_wave(batch_, kWaveFloats / (blocks_each * floats_for_each_tile()),
                  [&](const Wave& wave) { run(wave.blocks(block_tiles_)); });
    dk_.store(call_.gradients.dk, threads_);
    dv_.store(call_.gradients.dv, threads_);
    for (int which = 0; which < 2; ++which) {
      dbias_[which].store(call_.gradients.dbias[which], threads_);
    }
  }

 private:
  /// What a block leaves: `KeyGradients` for each key tile, and then dS, by head and slot.
  struct BySlot {
    float* sums;
    Matrix dscores;
  };

  [[nodiscard]] i64 floats_for_each_tile() const { return tile_sums_ + i64{dscore_rows_} * kTile; }

  [[nodiscard]] Range heads_of(const Block& block) const {
    return {tiling_.tile(block.kv_head, block.first_tile).heads.begin,
            tiling_.tile(block.kv_head, block.first_tile + block.tiles - 1).heads.end};
  }

  [[nodiscard]] std::vector<BySlot> memory_for(const std::vector<Block>& blocks) {
    i64 floats = 0;
    for (const Block& block : blocks) {
      floats += block.keys.tiles(kTile).size() * floats_for_each_tile();
    }
    if (floats > capacity_) {
      capacity_ = floats + floats / 4;
      memory_ = Scratch(1, capacity_);
    }
    Arena arena(memory_[0]);
    std::vector<BySlot> result;
    for (const Block& block : blocks) {
      const i64 tiles = block.keys.tiles(kTile).size();
      result.push_back({arena.floats(tiles * tile_sums_),
                        {arena.floats(dscore_rows_ * tiles * kTile), tiles * kTile}});
    }
    return result;
  }

  void run(const std::vector<Block>& blocks) {
    const std::vector<BySlot> results = memory_for(blocks);
    const auto kernel = dispatch([]<Isa isa> { return &run_backward<isa>; });
    parallel_for(std::ssize(blocks), threads_, [&](i64 index, int thread) {
      const auto [sums, dscores] = results[index];
      BiasSums dbias{};
      if (dscore_rows_ > 0) {
        const Range heads = heads_of(blocks[index]);
        std::fill(dscores[heads.begin], dscores[heads.end], 0.0F);
        dbias[0] = {.data = dscores.data, .head = dscores.pitch, .column = 1, .present = true};
      }
      const BackwardTask task{.block = blocks[index], .first = true, .dbias = &dbias};
      kernel(call_, &task, 1, Arena(scratch_[thread]), sums);
    });
    parallel_for(threads_, threads_, [&](i64 part, int /*thread*/) {
      for (std::size_t index = 0; index < blocks.size(); ++index) {
        add_key_gradients(blocks[index], results[index].sums, part);
        for (const Strided& sums : dbias_views_) {
          if (sums.present) add_dscores(blocks[index], results[index].dscores, sums, part);
        }
      }
    });
  }

  // These two add only to the keys of one thread's `part`.

  void add_key_gradients(const Block& block, float* by_slot, i64 part) const {
    const Sequence& sequence = *block.sequence;
    Arena arena(by_slot);
    for (int first = 0; first < block.keys.end; first += kTile) {
      const KeyGradients tile(arena, problem_);
      for (int slot = first; slot < min(first + kTile, block.keys.end); ++slot) {
        const int row = sequence.k_start + block.chosen.keys[slot];
        if (row % threads_ != part) continue;
        const auto add = [&](const Strided& sums, const float* terms, int columns, float factor) {
          auto* total = sums.at<float>(sums.offset(sequence.batch, block.kv_head, row));
#pragma omp simd
          for (int column = 0; column < columns; ++column) total[column] += terms[column] * factor;
        };
        add(dk_view_, tile.dk[slot - first], problem_.head_dim, problem_.score.scale);
        add(dv_view_, tile.dv[slot - first], problem_.value_dim, keep_scale_);
      }
    }
  }

  void add_dscores(const Block& block, Matrix dscores, const Strided& sums, i64 part) const {
    const Range heads = heads_of(block);
    for (int slot = 0; slot < block.keys.end; ++slot) {
      const int column = sums.column == 0 ? 0 : block.chosen.keys[slot];
      if (column / kLine % threads_ != part) continue;
      for (int head = heads.begin; head < heads.end; ++head) {
        *sums.at<float>(sums.offset(block.sequence->batch, head, block.chosen.row, column)) +=
            dscores[head][slot];
      }
    }
  }

  const Batch& batch_;
  const BackwardCall& call_;
  const Problem& problem_ = call_.problem;
  int threads_ = batch_.threads;
  Tiling tiling_{1, problem_.group()};
  int block_tiles_ = static_cast<int>(
      min<i64>(tiles_in_cache(floats_for<BackwardTileBuffers>(problem_)), tiling_.count()));
  i64 tile_sums_ = floats_for<KeyGradients>(problem_);
  float keep_scale_ = problem_.dropout ? problem_.dropout->keep_scale : 1;
  int dscore_rows_ = 0;  ///< The heads, if a bias needs dS.
  Scratch scratch_{threads_, floats_for<BackwardKeyBuffers>(problem_) +
                                 block_tiles_* floats_for<BackwardTileBuffers>(problem_)};
  Scratch memory_{0, 0};  ///< Of a wave's `BySlot`.
  i64 capacity_ = 0;
  Sums dk_;
  Sums dv_;  ///< Empty if dk takes the sum of both.
  std::array<Sums, 2> dbias_;
  Strided dk_view_;
  Strided dv_view_;
  BiasSums dbias_views_;  ///< Absent where a gradient is not wanted, or is known to be 0.
};

}  // namespace

void forward_chosen(const Batch& batch, const Call& call) {
  constexpr i64 kWaveKeyTiles = 1024;  // For each thread.
  const Problem& problem = call.problem;
  const i64 tile_floats = floats_for<ForwardTileBuffers>(problem);
  const auto most_tiles =
      static_cast<int>(min<i64>(tiles_in_cache(tile_floats), Tiling(1, problem.group()).count()));
  const Scratch scratch(batch.threads, floats_for<KeyBuffers>(problem) + most_tiles * tile_floats);
  const auto kernel = dispatch([]<Isa isa> { return &run_forward<isa>; });
  for_each_wave(batch, kWaveKeyTiles, [&](const Wave& wave) {
    const std::vector<Block> blocks = wave.blocks(wave.queries() < batch.threads ? 1 : most_tiles);
    std::vector<ForwardTask> tasks(blocks.size());
    std::ranges::transform(blocks, tasks.begin(), [](const Block& x) { return ForwardTask{x}; });
    const std::vector<Run> runs =
        runs_of(blocks, batch.threads, [](const Block& block) { return block.cost(); });
    parallel_for(std::ssize(runs), batch.threads, [&](i64 index, int thread) {
      kernel(call, &tasks[runs[index].first], runs[index].count, Arena(scratch[thread]));
    });
  });
}

void backward_chosen(const Batch& batch, const BackwardCall& call) { Backward(batch, call).run(); }

}  // namespace rapt::cpu
