#include "cuda/families/wide/chunks.hpp"

#include <algorithm>

#include "cuda/families/portable/plan.hpp"
#include "cuda/plan/hopper_tiles.hpp"

namespace rapt::cuda::wide {
namespace {

using hopper::Chunk;
using hopper::ChunkConfig;
using hopper::ChunkGemmsConfig;
using hopper::ChunkScoresConfig;

constexpr int kSide = Chunk::kSide;

/// The size of the fewest equal parts of `total` that are no larger than `most`.
int even_part(int total, int most) { return ceil_div(total, ceil_div(total, std::max(most, 1))); }

void for_each_part(Range all, int size, const auto& visit) {
  for (int begin = all.begin; begin < all.end; begin += size) {
    visit(all.intersect({begin, begin + size}));
  }
}

/// The most tiles of a side with `rows` that one tile of the other side sees.
int reach_in_tiles(const Problem& problem, int rows) {
  return std::min(ceil_div(band_reach(problem, kSide, rows) - 1, kSide) + 1, ceil_div(rows, kSide));
}

ChunkConfig config_for(const Request& request, int columns) {
  auto config = hopper::for_problem<ChunkConfig>(request.problem, kNoTiledBias);
  config.columns = columns;
  hopper::deepen(config, &ChunkConfig::stages, 6, request.limits);
  return config;
}

ChunkGemmsConfig gemms_config(const Request& request) {
  ChunkConfig config = config_for(request, 256);
  config.scores = ScoreOptions{.type = config.scores.type, .mask = config.scores.mask};
  return {{config}};
}

}  // namespace

Chunks::Chunks(const Problem& problem, const ChunkGemmsConfig& gemms, int multiprocessors,
               int most_slots, int most_width)
    : largest{.group = problem.group(),
              .qk_blocks = gemms.blocks(gemms.head_dim),
              .v_blocks = gemms.blocks(gemms.value_dim)},
      all_units(problem.sequences() * problem.kv_heads),
      all_strips(ceil_div(problem.q.rows, kSide) * problem.group()),
      all_keys(ceil_div(problem.k.rows, kSide)) {
  const int reach = reach_in_tiles(problem, problem.k.rows);
  const int width = largest.width = even_part(reach, most_width);
  cuts_keys = width < reach;
  const int strips = largest.strips.end = even_part(all_strips, most_slots / width);
  largest.units.end = even_part(all_units, most_slots / width / all_strips);

  // With few KV heads, a sum for dK or dV could take longer than an SM's share of the chunk. Splits
  // keep it under three quarters of that, unless their accumulators would outgrow the slots.
  const int depth = std::min(strips, reach_in_tiles(problem, problem.q.rows) * problem.group());
  const int blocks = largest.qk_blocks + largest.v_blocks;
  const int work =
      largest.slots() * (blocks + largest.qk_blocks) / (is_triangular(problem) ? 2 : 1);
  const i64 wanted = ceil_div(i64{4} * depth * multiprocessors, i64{3} * work);
  const i64 room = kMostSlots / 2 / (i64{largest.units.size()} * all_keys * blocks);
  largest.splits =
      static_cast<int>(std::max<i64>(std::min({wanted, room, depth / kMinIterations}), 1));
}

void Chunks::for_each(const Sequence& shape, const std::function<void(const Chunk&)>& visit) const {
  Chunk chunk = largest;
  chunk.shape = shape;
  const auto visit_keys = [&](Range keys) {
    chunk.keys = keys;
    chunk.width = std::min(largest.width, keys.size());
    if (!keys.empty()) visit(chunk);
  };
  for_each_part({0, all_units}, largest.units.size(), [&](Range units) {
    chunk.units = units;
    for_each_part({0, all_strips}, largest.strips.size(), [&](Range strips) {
      chunk.strips = strips;
      const Range keys = chunk.all_keys_of(strips);
      if (!cuts_keys || keys.empty()) return visit_keys(keys);
      for_each_part(keys, even_part(keys.size(), largest.width), visit_keys);
    });
    // What is left is to sum the splits, and to zero the gradients of keys that no query sees.
    chunk.strips = {};
    const Range finished = largest.splits == 1 ? chunk.all_keys_of({0, all_strips}) : Range{};
    visit_keys({0, finished.begin});
    visit_keys({finished.end, all_keys});
  });
}

i64 Chunks::dq_accumulators() const {
  return cuts_keys ? i64{largest.units.size()} * largest.strips.size() * largest.qk_blocks : 0;
}

i64 Chunks::dkv_accumulators() const {
  if (largest.splits == 1 && largest.strips.size() == all_strips) return 0;
  return i64{largest.units.size()} * all_keys * (largest.qk_blocks + largest.v_blocks) *
         largest.splits;
}

ChunkedBackward::ChunkedBackward(const Request& request)
    : pass_(ChunkScoresConfig{{config_for(request, kSide)}}, request,
            [&](int /*which*/) { return portable::bias_gradient_config(request.problem, 1); }),
      gemms_(gemms_config(request)),
      chunks_(request.problem, gemms_, request.limits.multiprocessors),
      blocks_(grid_of(gemms_, request.limits).resident) {
  pass_.work.blocks = std::min(chunks_.largest.slots(), blocks_);
}

void ChunkedBackward::launch(const BackwardCall& backward) const {
  pass_.launch(backward, [&](const GradientSums& sums, int* counter) {
    launch_chunks(backward, sums, counter);
  });
}

void ChunkedBackward::launch_chunks(const BackwardCall& backward, const GradientSums& sums,
                                    int* counter) const {
  Call& call = backward.call;
  const Shape slots{.rows = chunks_.largest.slots() * Chunk::kSlotRows, .columns = kSide};
  hopper::ChunkParams scores{};
  scores.sums = sums;
  scores.slots.layout = contiguous(call.take<u16>(slots.elements()), slots, backward.problem.type);
  scores.inner = backward.problem.inner;
  scores.kv_heads = backward.problem.kv_heads;
  scores.tile_counter = counter;
  hopper::ChunkParams gemms = scores;
  gemms.dq_accumulators = call.take<float>(chunks_.dq_accumulators() * gemms_.accumulator_floats());
  gemms.dkv_accumulators =
      call.take<float>(chunks_.dkv_accumulators() * gemms_.accumulator_floats());
  map_source(call, gemms.slots, kSide, ChunkGemmsConfig::kBox);
  backward.inputs.bind(pass_.kernel, scores);
  backward.inputs.bind(gemms_, gemms);

  const auto launch = [&](const Chunk& chunk) {
    scores.chunk = gemms.chunk = chunk;
    call.launch(pass_.kernel, scores, std::min(chunk.slots(), blocks_));
    call.launch(gemms_, gemms, std::min(chunk.sums(), blocks_));
  };
  // All chunks have the same kernels and buffers, and there may be thousands.
  if (call.is_dry_run()) return launch(chunks_.largest);
  chunks_.for_each(Schedules(backward).common_sequence(), launch);
}

void ChunkedBackward::describe(std::ostream& text, const Problem& problem) const {
  pass_.describe(text, problem);
  const Chunk& chunk = chunks_.largest;
  describe_kernel(text, "gradients from stored P and dS", gemms_, blocks_);
  text << "; chunks of up to " << chunk.slots() << " tiles";
  if (chunk.splits > 1) text << "; queries split " << chunk.splits << " ways to fill the GPU";
}

}  // namespace rapt::cuda::wide
