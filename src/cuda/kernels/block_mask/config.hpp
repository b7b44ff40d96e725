// Configurations and launch parameters of the kernels that build a block mask.
#pragma once

#include "cuda/kernels/params.hpp"
#include "rules/fingerprint.hpp"
#include "rules/mask_builder.hpp"

namespace rapt::cuda {

struct FingerprintConfig {
  static constexpr const char* kSource = "cuda/kernels/block_mask/fingerprint.cu";
  static constexpr const char* kEntry = "rapt_block_mask_fingerprint";
  static constexpr int kThreads = 1024;

  int unused = 0;  ///< A configuration has at least one word.
};

struct FingerprintParams {
  Fingerprint fingerprint;
  SparseMask mask;

  void declare(auto& access) const {
    for (const Fingerprint::Span& span : fingerprint.spans) access.reads(span.data);
    access.writes(mask.grid.data);
  }
};

struct StartMaskConfig {
  static constexpr const char* kSource = "cuda/kernels/block_mask/start.cu";
  static constexpr const char* kEntry = "rapt_start_block_mask";
  static constexpr int kThreads = 256;

  ScoreProgram program;
};

struct MaskRowsConfig {
  static constexpr const char* kSource = "cuda/kernels/block_mask/rows.cu";
  static constexpr const char* kEntry = "rapt_block_mask_rows";
  static constexpr int kGroupWords = MaskBuilder::kGroupKeys / 32;

  ScoreProgram program;
  int has_lists = 0;
  /// The most blocks of queries in a row of entries. 0 if blocks fill the entries that they touch.
  int query_blocks = 0;

  static constexpr MaskRowsConfig of(const ScoreProgram& program, const BlockLists& lists) {
    // Two sizes of shared memory serve all the block sizes that do not fill entries.
    constexpr int kFewBlocks = 8;
    const bool few = most_touched(SparseMask::kSide, lists.block_queries) <= kFewBlocks;
    return {program, lists.present(),
            lists.fill_entries() ? 0
            : few                ? kFewBlocks
                                 : SparseMask::kSide};
  }

  [[nodiscard]] constexpr bool has_tiles() const {
    return !program.is_identity() || query_blocks > 0;
  }
  [[nodiscard]] constexpr int threads() const { return has_tiles() ? 256 : 32; }
  [[nodiscard]] constexpr int tile_bytes() const {
    return has_tiles() ? SparseMask::kGroupEntries * SparseMask::kTileWords * 4 : 0;
  }
  [[nodiscard]] constexpr int shared_bytes() const {
    return tile_bytes() + query_blocks * kGroupWords * static_cast<int>(sizeof(Listed));
  }
};

struct BlockMaskParams {
  MaskBuilder builder;
  ScoreParams function;  ///< Only its numbers, its tables and the status word are set.

  void declare(auto& access) const {
    function.declare(access);
    for (const BlockLists::List& list : builder.lists.lists)
      access.reads(list.counts, list.indices);
    access.reads(builder.previous.grid.data);
    access.writes(builder.mask.grid.data, builder.summaries);
  }
};

}  // namespace rapt::cuda
