// The parts of configurations and launch parameters that several attention kernels have in common.
// Host and device both include this file.
//
// Launch parameters `declare` every buffer that they point to: see cuda/launch/access.hpp.
#pragma once

#include "cuda/kernels/tiles/tile_shape.hpp"
#include "rules/dropout.hpp"
#include "rules/pages.hpp"
#include "rules/score.hpp"
#include "rules/sequence.hpp"
#include "rules/sparse_mask.hpp"

namespace rapt::cuda {

/// How a kernel reads a bias.
enum class BiasAccess : u8 {
  none,
  tiled,    ///< Through shared memory, by TMA.
  per_key,  ///< From global memory, one value for all queries.
  strided,  ///< From global memory, element by element.
};

struct BiasOption {
  BiasAccess access = BiasAccess::none;
  Scalar type = Scalar::float32;
};

/// Any kind but the first converts to true.
enum MaskKind : u8 { kNoMask, kMaskBits, kSparseMask };

/// The score options that a kernel is compiled for. Positions, lengths and sinks are not among
/// them: they cost nothing in the inner loop, so every kernel takes them at run time.
struct ScoreOptions {
  Scalar type = Scalar::bfloat16;  ///< Of q, k and v.
  MaskKind mask = kNoMask;
  bool dropout = false;
  /// Whether q . k is multiplied by the scale before softmax. Otherwise the scale is folded into
  /// the FMA that precedes each exp2.
  bool scaled = false;
  bool max_scores = false;  ///< See tiles/max_scores.cuh. Only in forward.
  u8 padding[3] = {};
  BiasOption bias[2] = {};
  ScoreProgram program;

  /// At most one bias is tiled. This is it, or one with access `none`.
  [[nodiscard]] constexpr BiasOption tiled_bias() const {
    for (const BiasOption& option : bias) {
      if (option.access == BiasAccess::tiled) return option;
    }
    return {};
  }
};

constexpr ScoreOptions without_mask(ScoreOptions options) {
  options.mask = kNoMask;
  return options;
}

struct ScoreParams {
  ScoreScalars rule;
  float scale_log2 = 0;  ///< A score times this is its exponent in base 2. Always positive.
  MaskBits mask;
  Strided block_mask;
  SparseMask sparse_mask;  ///< In place of those two.
  Strided mask_faults;     ///< Of a sparse mask.
  Strided bias[2];
  Strided captured[kMaxCaptured];
  Strided sinks;
  DropoutRule dropout;
  const u64* dropout_key = nullptr;
  const void* tables[kMaxTables] = {};
  int* status = nullptr;  ///< Set in forward, if the program or the mask can have a fault.

  template <MaskKind kKind>
  [[nodiscard]] constexpr const auto& mask_as() const {
    if constexpr (kKind == kSparseMask) {
      return sparse_mask;
    } else {
      return mask;
    }
  }

  void declare(auto& access) const {
    access.reads(mask.data, block_mask, sparse_mask.grid.data, mask_faults);
    access.reads(bias, captured, sinks, dropout_key);
    for (const void* table : tables) access.reads(table);
    access.shares(status);
  }
};

/// A row's probabilities are 2^((score - shift) * scale_log2 - offset). `shift` is 0 unless the
/// scores are so large that one float could not hold both their maximum and their log-sum.
struct alignas(8) RowStats {
  float shift;
  float offset;
};

/// What forward writes for each query.
struct RowResults {
  Strided out;
  Strided lse;
  Strided stats;     ///< `RowStats`, when training.
  Strided residual;  ///< Bytes, unless nothing will need them: see residual.cuh.
};

/// One tile of a varlen batch. Unused and bad rows are listed as sequences with a negative `index`
/// and no rows on the other side, so that the main kernels fill in their results too.
struct alignas(16) TileEntry {
  Sequence sequence;
  int first = 0;         ///< The entry of the sequence's first tile.
  int count = 0;         ///< Its number of tiles, times `splits`.
  int splits = 1;        ///< Split-KV: see `VarlenLoad`.
  int first_result = 0;  ///< Of its splits. They run by work tile, KV head and split.
};

/// The order in which CTAs take work tiles: (sequence, head, tile) triples.
struct Schedule {
  static constexpr int kNoLastGroup = 0x7fffffff;

  Sequence shape;  ///< Of every sequence, unless there is a table.
  int sequences = 0;
  int inner = 1;  ///< The extent of the inner batch axis.
  int heads = 0;
  int tiles = 0;  ///< In a sequence, unless there is a table.
  /// This many heads advance through their tiles together. More of them put the long work tiles of
  /// a causal problem earlier; fewer keep what they share in L2.
  int together = 1;
  /// The heads from this multiple of `together` on are all one group.
  int last_group = kNoLastGroup;
  bool last_tile_first = false;
  bool batch_fastest = false;  ///< Neighbouring work tiles share a head, and so a broadcast bias.

  const TileEntry* table = nullptr;
  const int* table_size = nullptr;
  int* tile_counter = nullptr;  ///< Counts the work tiles taken. Null for round-robin.
};

/// A float32 GEMM (tiles/hi_lo.cuh) sums this many products on the tensor cores before it adds them
/// to the total. It is the same in every kernel, and so are the bits of the scores.
constexpr int segment_depth(int terms) { return terms == 2 ? 64 : 32; }

/// An input of the GEMMs.
///
/// The Hopper kernels read it by TMA, with the bounds of each sequence checked by the hardware. A
/// tensor map has fixed extents, but a sequence may end anywhere, and what lies beyond it may be a
/// neighbour's NaN. So the map claims `kRows` rows, and a sequence of n rows is addressed as the
/// last n. Two more axes, with strides of 16 bytes and of 2^34, add any byte offset modulo 2^64,
/// which moves those last rows onto the sequence. Batch and head strides are then free as well.
struct Source {
  static constexpr int kRows = 1 << 30;
  static constexpr int kFineShift = 4;
  static constexpr int kCoarseShift = 34;

  TensorMap map;
  /// For a float32 input, its 16-bit terms, side by side in each row: see passes/to_hi_lo.cu.
  Strided layout;
  Strided row_scales;  ///< Of those terms: see `RowScale`.
};

/// Where two sets of kernels are queued and the device chooses, says whether this one runs.
struct Guard {
  const int* word = nullptr;
  int runs_on = 0;

  [[nodiscard]] bool passes() const { return word == nullptr || *word == runs_on; }
};

/// What every kernel with GEMMs is given.
struct MainloopParams {
  Source q;
  Source k;
  Source v;
  Source bias;  ///< The tiled one.
  ScoreParams scores;
  Guard guard;
  int group = 1;  ///< Query heads for each key head.
  /// Where a kernel makes only some columns of its result: which block of them.
  int column_block = 0;
  PageTable pages;     ///< Those that a sequence uses are in the pool: see passes/check_pages.cu.
  Strided descale[3];  ///< Of q, k and v.

  void declare(auto& access) const {
    scores.declare(access);
    access.reads(q, k, v, bias, guard.word, pages, descale);
  }
};

/// The last work tiles of a Hopper kernel, which decide how long some CTAs stand idle.
/// Either each is split along its keys, or, under a mask, they are taken longest first. A varlen
/// batch uses only `results`, and has its splits in its `TileEntry`s.
struct LastWave {
  static constexpr int kWarpRows = 16;  ///< Those of a warp.
  static constexpr int kHeaderBytes = 128;

  int first = 0x7fffffff;  ///< In the schedule.
  int work_tiles = 0;
  int splits = 1;
  char* results = nullptr;  ///< If split: a `SplitResult` for each work tile, split and warp.
  int* order = nullptr;     ///< If sorted: the work tiles, counted from `first`.

  [[nodiscard]] constexpr bool split() const { return splits > 1; }
  [[nodiscard]] constexpr bool sorted() const { return splits == 1 && work_tiles > 0; }
  /// The place in the schedule of the work tile that is taken `index`th.
  [[nodiscard]] u32 in_order(u32 index) const {
    const int rank = static_cast<int>(index) - first;
    return sorted() && Range{0, work_tiles}.contains(rank) ? first + order[rank] : index;
  }
  /// A row's statistics take the room of eight more columns.
  static constexpr int warp_bytes(int value_dim) {
    return kHeaderBytes + kWarpRows * (value_dim + 8) * 4;
  }
};

/// Numbers the tiles of keys in the order in which they are taken: first to last, or the reverse.
struct KeyOrder {
  int reverse = 0;  ///< 0 or -1.

  [[nodiscard]] constexpr int tile_of(int number) const { return number ^ reverse; }
  [[nodiscard]] constexpr Range numbers_of(Range tiles) const {
    return reverse == 0 ? tiles : Range{-tiles.end, -tiles.begin};
  }
};

/// The largest squared norms among the fp8 rows of one sequence and KV head, before descaling.
///
/// An fp8 MMA cuts each term of q . k, and its running sum, to 14 bits counted from the largest of
/// them. |q| |k| bounds them all, so it bounds the error of each term. That error is worst where a
/// few columns hold most of the norm, so a row's squared norm counts as at least
/// 3/8 sqrt(head size) times that of any vector of 16 columns.
///
/// Only small terms are cut, and if they have one sign their errors add up. Signs depend on both
/// rows, but a small term needs a small element in one of them, so each row counts those.
struct RowNorms {
  /// The greatest scale * sqrt(`squared_bound()`) that is left to fp8 MMAs; see docs/numerics.md.
  static constexpr float kLimit = 50;

  struct Side {
    float plain;
    float weighted;  ///< Likewise, but a row counts as more if it has many small elements.
  };
  Side q;
  Side k;
  int exceeded;  ///< Becomes 1 once the bound is known to be over the limit, and then stays so.

  /// Where a head's norms are among those of a call.
  static constexpr u32 index(const Schedule& schedule, const Sequence& sequence, u32 kv_head) {
    return kv_head * schedule.sequences + sequence.index;
  }

  [[nodiscard]] constexpr float squared_bound() const {
    return max(q.weighted * k.plain, q.plain * k.weighted);
  }
};

struct ForwardParams : MainloopParams {
  Schedule schedule;
  RowResults results;

  // The rest is only for the kernel in hopper/forward.
  const RowNorms* norms = nullptr;  ///< For fp8 queries: see fp8_fallback.hpp there.
  LastWave last_wave;
  KeyOrder order;
  bool concurrent = false;  ///< Earlier kernels may still be running: see launch/overlap.hpp.
  BatchLayout batch;
  int* status = nullptr;

  Strided max_scores;  ///< For any kernel.

  void declare(auto& access) const {
    MainloopParams::declare(access);
    access.reads(batch);
    access.writes(last_wave.results);
    // The kernel for short sequences writes other rows, and index_sequences publishes its table.
    access.shares(results, max_scores, status, schedule.table, schedule.table_size);
    access.shares(norms);  // row_norms may still be setting `exceeded`.
    if (last_wave.sorted()) {
      access.after_wait(schedule.tile_counter, last_wave.order);
    } else {
      access.shares(schedule.tile_counter);
    }
  }
};

}  // namespace rapt::cuda
