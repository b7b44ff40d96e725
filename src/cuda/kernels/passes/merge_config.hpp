// The configuration and launch parameters of merge.cu. Host and device both include this file.
#pragma once

#include "rules/merge.hpp"

namespace rapt::cuda {

struct MergeResultsConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/merge.cu";
  static constexpr const char* kEntry = "rapt_merge";
  static constexpr int kThreads = 128;
  static constexpr int kRowThreads = 4;
  static constexpr int kVectorWidth = 8;
  u16 width = 1;  ///< Columns in one access: `kVectorWidth` if all rows are contiguous and aligned.
  bool backward = false;
  bool has_table = false;
};

/// The parameters hold `kPartials` partial results. If there are more, earlier launches of the same
/// kernel copy them, that many at a time, to a table in the workspace. Unlike a copy from host
/// memory, this can be captured in a CUDA graph.
struct MergeResultsParams {
  static constexpr int kPartials = 8;
  Merge merge;
  MergeTensors partials[kPartials];
  MergeTensors* table = nullptr;
  int copy_to = -1;  ///< Unless negative, the launch only copies `partials` to this table index.

  void declare(auto& access) const {
    access.reads(merge.merged.dout, merge.merged.dlse);
    access.writes(merge.merged.out, merge.merged.lse, table);
    for (const MergeTensors& partial : partials) {
      access.reads(partial.out, partial.lse);
      access.writes(partial.dout, partial.dlse);
    }
  }
};

}  // namespace rapt::cuda
