// The launches that tell a backward kernel, under a sparse mask, which queries each tile of keys
// meets, and in which order to take those tiles.
#pragma once

#include <algorithm>

#include "cuda/families/family.hpp"
#include "cuda/plan/backward.hpp"

namespace rapt::cuda {

struct KeyTileLists {
  KeyTileLists() = default;

  KeyTileLists(const BackwardCall& backward, const BackwardWork& plan, const Schedule& schedule) {
    Call& call = backward.call;
    const Problem& problem = backward.problem;
    const SparseMask& mask = backward.inputs.scores().sparse_mask;
    const TiledWork& work = plan.work;
    const int entries = work.tile_rows / SparseMask::kSide;
    const int heads_apart = mask.grid.shape.heads > 1 ? problem.group() : 1;
    index = {.line_words =
                 countable(i64{mask.grid.entry_rows()} * heads_apart) / QueryIndex::kWordBits + 1,
             .key_tiles = ceil_div(mask.grid.entry_columns(), entries),
             .heads_apart = heads_apart,
             .heads_sharing = problem.group() / heads_apart};
    const i64 lines = countable(mask.grid.shape.matrices() / heads_apart * index.key_tiles);
    index.words = call.take<QueryIndex::Word>(lines * index.line_words);
    call.launch(IndexQueriesConfig{}, IndexQueriesParams{mask, index, entries}, lines);

    // In deterministic mode, tiles of keys add to dQ in their own order, and so must start in it.
    if (problem.varlen() || problem.deterministic || work.work_tiles <= work.blocks) return;
    const i64 count = std::min<i64>(work.work_tiles, SortLastWaveConfig::kMostWorkTiles);
    last_wave = {.first = static_cast<int>(work.work_tiles - count),
                 .work_tiles = static_cast<int>(count),
                 .order = call.take<int>(count)};
    call.launch(SortLastWaveConfig{SortLastWaveConfig::kIndexed},
                SortLastWaveParams{.schedule = schedule,
                                   .last_wave = last_wave,
                                   .sparse_mask = mask,
                                   .index = index,
                                   .warpgroups = entries,
                                   .group = problem.group(),
                                   .splits = plan.splits,
                                   .blocks = work.blocks},
                1);
  }

  QueryIndex index;
  LastWave last_wave;
};

}  // namespace rapt::cuda
