// Configurations and launch parameters of the kernels for few queries.
// Host and device both include this file.
#pragma once

#include "cuda/kernels/mma_sync/operand_shape.hpp"
#include "rules/pages.hpp"

namespace rapt::cuda::decode {

/// The warps of a block differ in their rows, their columns of K and V, or their keys. Those with
/// the same keys are a crew, and share a ring of K and V in shared memory.
struct Config {
  static constexpr const char* kSource = "cuda/families/decode/attend.cu";
  static constexpr const char* kEntry = "rapt_decode";
  static constexpr int kWarps = 4;
  static constexpr int kEntryBytes = 96;

  ScoreOptions scores;  ///< Its type is that of q.
  int head_dim = 0;
  int value_dim = 0;
  int row_warps = 1;
  int column_warps = 1;
  int crew_keys = 0;  ///< In one step.
  int stages = 0;
  bool fp8 = false;  ///< K and V.
  bool paged = false;
  bool varlen = false;
  bool read_once = false;  ///< K and V are not worth keeping in L2.

  [[nodiscard]] static constexpr int threads() { return 32 * kWarps; }
  [[nodiscard]] constexpr int crew_warps() const { return row_warps * column_warps; }
  [[nodiscard]] constexpr int crews() const { return kWarps / crew_warps(); }
  [[nodiscard]] constexpr int rows() const { return 16 * row_warps; }
  [[nodiscard]] constexpr int keys() const { return crews() * crew_keys; }

  /// Tiles count in 16-bit words, each of which holds this many elements.
  [[nodiscard]] constexpr int per_word() const { return fp8 ? 2 : 1; }
  [[nodiscard]] constexpr int warp_words(int dim) const {
    return round_up(ceil_div(dim / per_word(), column_warps), 16);
  }
  [[nodiscard]] constexpr int warp_columns(int dim) const { return warp_words(dim) * per_word(); }
  [[nodiscard]] constexpr TileShape whole(int dim) const {
    return TileShape::of(crew_keys, column_warps * warp_words(dim));
  }

  /// K and V have the same panels, so that a thread loads the same rows of both.
  [[nodiscard]] constexpr portable::OperandShape operand(int dim) const {
    TileShape tile = whole(dim);
    tile.span = max(whole(head_dim).span, whole(value_dim).span);
    return {tile, dim / per_word()};
  }
  [[nodiscard]] constexpr portable::OperandShape k() const { return operand(head_dim); }
  [[nodiscard]] constexpr portable::OperandShape v() const { return operand(value_dim); }
  [[nodiscard]] constexpr int stage_bytes() const { return k().bytes() + v().bytes(); }

  /// When the keys are done, each crew leaves its rows where the rings were: the floats of the
  /// output, then the row's `Weight`. The pitch puts neighbouring rows in different banks.
  [[nodiscard]] constexpr int result_columns() const {
    return column_warps * warp_columns(value_dim);
  }
  [[nodiscard]] constexpr int result_pitch() const { return 4 * (result_columns() + 8); }

  struct SharedMap {
    u32 rings;
    u32 products;  ///< Each warp's part of Q K^T, if it has only some of the columns.
    u32 entries;   ///< What each warp knows of the current sequence.
    u32 end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {memory.bytes(crews() * max(stages * stage_bytes(), rows() * result_pitch())),
            memory.bytes(column_warps > 1 ? kWarps * 16 * crew_keys * 4 : 0),
            memory.bytes(kWarps * kEntryBytes), memory.bytes(0)};
  }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

struct MergeConfig {
  static constexpr const char* kSource = "cuda/families/decode/merge.cu";
  static constexpr const char* kEntry = "rapt_decode_merge";
  static constexpr int kThreads = 128;
  static constexpr int kPartsAtOnce = 6;  ///< That a lane has in flight.
  int lanes = 1;  ///< That share out the parts of the same four columns. A power of two.
};

/// How the work is shared out: see shares.cuh.
struct Division {
  static constexpr int kMostFixedParts = 16;

  int teams = 0;
  int head_tiles = 1;  ///< For each key head. A team has a block for each of them.
  int heads = 1;       ///< Query heads in a block.
  int queries = 1;     ///< In a job.
  // Lengths on the line, in tiles of keys.
  int job_overhead = 0;  ///< What starting and ending a job costs.
  int least_job = 0;
  int least_share = 1;  ///< Of a team.
  /// If not 0, jobs are cut by their own length alone, into parts of at least this many tiles.
  int fixed_part = 0;
  int most_parts = 1;  ///< Of one job.
  /// Longer sequences, and rows that no sequence uses, are left to another kernel. If 0, none are.
  int most_queries = 0;

  /// Each sequence may have a cut job if the parts are fixed, and otherwise each team may start
  /// one.
  [[nodiscard]] constexpr int cuts(int sequences) const {
    return most_parts == 1 ? 0 : fixed_part > 0 ? sequences : teams;
  }
  [[nodiscard]] constexpr i64 slots(int sequences) const {
    return i64{cuts(sequences)} * (fixed_part > 0 ? most_parts : 2);
  }
  /// Where a part of a cut job waits to be merged.
  [[nodiscard]] constexpr i64 slot(int cut, int part) const {
    if (fixed_part > 0) return i64{cut} * most_parts + part;
    return cut + (part == 0 ? teams : part);
  }
};

/// The rows of q and of the results that a job covers.
struct JobRows {
  BatchIndex batch;
  int first = 0;
  int count = 0;
};

struct alignas(16) Cut {
  JobRows job;
  int parts = 0;  ///< 0 if no job was cut here.
};

/// What some of a row's keys weigh in its softmax.
struct alignas(8) Weight {
  float max = -kInfinity;  ///< The score that gives the reference: see tiles/row_stats.cuh.
  float sum = 0;

  /// Stands for a sequence with a bad page.
  static constexpr Weight bad() { return {.sum = -1}; }
  [[nodiscard]] constexpr bool is_bad() const { return sum < 0; }
};

/// The workspace between the two kernels.
struct Parts {
  Cut* cuts = nullptr;
  Weight* weights = nullptr;  ///< By slot, query and head.
  float* values = nullptr;    ///< Likewise, then by column.
};

struct Params {
  Division division;
  int heads = 0;
  int group = 1;
  int value_dim = 0;
  int cuts_per_warp = 1;  ///< That the merge goes through.
  Parts parts;
  int* status = nullptr;
  BatchLayout batch;
  Strided q;
  Strided k;
  Strided v;
  PageTable pages;
  Strided out;
  Strided residual;  ///< If present, it has the strides of `out`.
  Strided lse;
  Strided descale[3];
  ScoreParams scores;

  /// The row of `Parts::weights`.
  [[nodiscard]] constexpr i64 part_row(i64 slot, int query, int head) const {
    return (slot * division.queries + query) * heads + head;
  }

  void declare(auto& access) const {
    scores.declare(access);
    access.reads(batch, q, k, v, pages, descale);
    access.writes(parts.cuts, parts.weights, parts.values, status, out, residual, lse);
  }
};

}  // namespace rapt::cuda::decode
