// Configurations and launch parameters of the auxiliary kernels, for host and device.
#pragma once

#include "cuda/kernels/gradient_params.hpp"
#include "cuda/kernels/split_kv.hpp"
#include "rules/merge.hpp"

namespace rapt::cuda {

struct IndexConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/index_sequences.cu";
  static constexpr const char* kEntry = "rapt_index_sequences";
  static constexpr int kThreads = 256;  ///< Few enough to fit on an SM with another kernel.
  static constexpr bool kCanOverlap = true;
  int splits = 0;  ///< 1 if it may split the keys of long sequences: see `VarlenSplits`.
};

/// The work tiles of a varlen batch, along its queries or its keys.
struct TileTable {
  TileEntry* entries = nullptr;
  int* size = nullptr;
  int tile_rows = 0;
  int fewest_rows = 0;  ///< Shorter sequences get no tiles. Runs of unused rows always do.
};

/// The longest sequences that the kernel for short ones takes. By default it takes none.
struct LengthLimits {
  int queries = 0;
  int keys = 0;

  [[nodiscard]] constexpr bool hold(const Sequence& sequence) const {
    return 0 < sequence.q_rows && sequence.q_rows <= queries && 0 < sequence.k_rows &&
           sequence.k_rows <= keys;
  }
};

/// A gradient whose rows are those of the queries, or those of the keys.
struct SideGradient {
  Strided tensor;
  int heads = 0;
  int columns = 0;
};

/// The Hopper forward kernel whose work tiles may be split.
struct VarlenSplits {
  SplitList list;  ///< Null if there is no such kernel.
  int blocks = 0;
  int kv_heads = 0;
  int group = 1;
  int packed_rows = 64;  ///< Work tiles are packed from pieces of this many queries of one head.
  int listed_keys = 0;   ///< If not 0, every query has this many keys.
};

/// CTA 0 makes the table of query tiles, and CTA 1, if launched, that of key tiles.
struct IndexParams {
  BatchLayout batch;
  TileTable queries;  ///< Without entries, there is only `tile_counter` to clear.
  TileTable keys;
  /// The sequences that the tables leave out, since the previous kernel does them.
  LengthLimits short_limits;
  Sequence* sequences = nullptr;  ///< Optional: every sequence, by index.
  int* tile_counter = nullptr;
  int* status = nullptr;
  /// In backward: dQ, dK and dV. Bad rows are filled with NaN here, and left out of the tables.
  SideGradient gradients[3];
  bool concurrent = false;  ///< The kernel for short sequences may still be running.
  VarlenSplits splits;

  void declare(auto& access) const {
    access.reads(batch);
    access.shares(splits.list.tiles, splits.list.size);
    access.writes(sequences);
    // The tables and the counter are complete before the next kernel starts.
    access.shares(queries.entries, queries.size, keys.entries, keys.size, tile_counter, status);
    for (const SideGradient& gradient : gradients) access.shares(gradient.tensor);
    access.admits_overlap(concurrent);
  }
};

struct FillRowsConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/fill_rows.cu";
  static constexpr const char* kEntry = "rapt_fill_rows";
  static constexpr int kThreads = 256;
  int unused = 0;
};

struct FillRowsParams {
  Strided tensor;
  Shape shape;
  float value = 0;

  void declare(auto& access) const { access.writes(tensor); }
};

struct MarkBadConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/mark_bad_gradients.cu";
  static constexpr const char* kEntry = "rapt_mark_bad_gradients";
  static constexpr int kThreads = 256;
  static constexpr int kBlocks = 32;
  int unused = 0;
};

struct MarkBadParams {
  /// Of a tensor that has no rows of q or k, and may be broadcast over the batch.
  struct Gradient {
    Strided tensor;
    Shape shape;
  };

  BatchLayout batch;
  Gradient gradients[2 + kMaxCaptured + kMaxTables + 1];  ///< The 2 are biases, and the 1 sinks.
  int count = 0;

  void declare(auto& access) const {
    access.reads(batch);
    for (const Gradient& gradient : gradients) access.writes(gradient.tensor);
  }
};

struct SortLastWaveConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/sort_last_wave.cu";
  static constexpr const char* kEntry = "rapt_sort_last_wave";
  static constexpr int kThreads = 1024;
  static constexpr int kMostWorkTiles = 16 * kThreads;
  /// Sampling a packed mask is slower, and has to end within the first work tiles.
  static constexpr int kMostSampled = 512;

  enum Lengths : int {
    kSampled,  ///< Of tiles of queries, under a packed mask.
    kOfRows,   ///< Of tiles of queries, under a sparse mask.
    kIndexed,  ///< Of tiles of keys, by a `QueryIndex`.
  } lengths = kSampled;
};

struct SortLastWaveParams {
  Schedule schedule;  ///< If it has a counter, that is cleared too.
  LastWave last_wave;
  Strided block_mask;
  SparseMask sparse_mask;
  QueryIndex index;
  int warpgroups = 0;  ///< Of 64 rows, in a work tile.
  int group = 1;
  int splits = 1;  ///< See `GradientSums`.
  int blocks = 0;  ///< Of the main kernel.

  void declare(auto& access) const {
    access.reads(block_mask, sparse_mask.grid.data, index.words);
    access.writes(schedule.tile_counter, last_wave.order);
    access.admits_overlap(index.words == nullptr);
  }
};

struct IndexQueriesConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/index_queries.cu";
  static constexpr const char* kEntry = "rapt_index_queries";
  static constexpr int kThreads = 256;
  int unused = 0;
};

struct IndexQueriesParams {
  SparseMask mask;
  QueryIndex index;
  int entries = 1;  ///< Of the mask, along a tile of keys.

  void declare(auto& access) const {
    access.reads(mask.grid.data);
    access.writes(index.words);
  }
};

struct CombineSplitsConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/combine_splits.cu";
  static constexpr const char* kEntry = "rapt_combine_splits";
  static constexpr int kWarps = 4;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kColumns = 16;  ///< For each warp.
  Scalar type = Scalar::bfloat16;
  bool listed = false;  ///< The work tiles are in a `SplitList`, and the grid is fixed.
  u8 padding[2] = {};
};

struct CombineSplitsParams {
  LastWave last_wave;
  RowResults results;
  int value_dim = 0;
  int tile_warps = 0;  ///< The consumer warps of a work tile.
  SplitList list{};

  void declare(auto& access) const {
    access.reads(last_wave.results, list.tiles, list.size);
    access.writes(results);
  }
};

struct PackMaskConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/pack_mask.cu";
  static constexpr const char* kEntry = "rapt_pack_mask";
  static constexpr int kThreads = 256;
  int unused = 0;
};

struct PackMaskParams {
  Strided mask;
  MaskBits bits;
  bool aligned = false;  ///< Rows are contiguous and start on 16 bytes.

  void declare(auto& access) const {
    access.reads(mask);
    access.writes(bits.data);
  }
};

struct CopyConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/copy.cu";
  static constexpr const char* kEntry = "rapt_copy";
  static constexpr int kThreads = 256;
  int element_bytes = 0;
  int paged =
      0;  ///< 1 if it copies just the used rows of a pool, with equal CTAs for each sequence.
};

/// Between a caller's tensor and a contiguous one whose rows are padded to a multiple of 8.
struct CopyParams {
  Strided tensor;
  Shape shape;
  void* staged = nullptr;
  bool inbound = true;
  BatchLayout batch{};
  PageTable pages{};

  void declare(auto& access) const {
    access.reads(batch, pages);
    access.reads(inbound ? tensor.data : staged);
    access.writes(inbound ? staged : tensor.data);
  }
};

struct WidenConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/widen_output.cu";
  static constexpr const char* kEntry = "rapt_widen_output";
  static constexpr int kThreads = 256;
  static constexpr int kColumns = 16;  ///< For each thread.
  Scalar type = Scalar::bfloat16;
  u8 padding[3] = {};
};

/// `rounded` and `residual` are contiguous, with rows padded to a multiple of `kColumns`.
struct WidenParams {
  Strided rounded;
  Strided residual;
  Strided out;
  Shape shape;

  void declare(auto& access) const {
    access.reads(rounded, residual);
    access.writes(out);
  }
};

struct WidenFp8Config {
  static constexpr const char* kSource = "cuda/kernels/passes/widen_fp8.cu";
  static constexpr const char* kEntry = "rapt_widen_fp8";
  static constexpr int kThreads = 256;
  static constexpr int kColumns = 8;  ///< For each thread.
  int vectors = 0;                    ///< Of that many columns, in a row.
};

struct WidenFp8Params {
  Strided tensor;  ///< Its rows are aligned, and padded with zeros.
  Shape shape;
  u16* wide = nullptr;

  void declare(auto& access) const {
    access.reads(tensor);
    access.writes(wide);
  }
};

struct HiLoConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/to_hi_lo.cu";
  static constexpr const char* kEntry = "rapt_to_hi_lo";
  static constexpr int kThreads = 128;
  static constexpr int kGroupRows = 4;  ///< Consecutive rows that the same lanes take.
  int columns = 0;
  int terms = 0;  ///< 16-bit terms for each float: 2 or 3.

  [[nodiscard]] constexpr int row_lanes() const {
    int lanes = 1;
    while (lanes < 32 && lanes * 8 < columns) lanes *= 2;
    return lanes;
  }
  [[nodiscard]] constexpr int block_rows() const { return kThreads / row_lanes() * kGroupRows; }
};

/// Set if a float32 tensor's range is too wide for two 16-bit terms (hi and lo). 0 at first.
struct TooWide {
  enum Cause : u8 { kNone, kOnlyDout, kInputs };

  int any;    ///< 1 if two terms would not do for some tensor.
  int cause;  ///< The greatest among those tensors.

  /// The most elements of one row that are far smaller than its largest, or zero.
  struct Sparseness {
    int in_any_row;
    int in_lossy_row;  ///< Among the rows of which two terms lose bits.
  };
  Sparseness of_first[2];  ///< Of q and of v, whose rows meet those of k and of dO.
};

struct HiLoParams {
  Guard guard;
  Strided tensor;
  Shape shape;
  int used_columns = 0;  ///< The rest are padding.
  u16* terms = nullptr;
  float* row_scales = nullptr;
  TooWide* too_wide = nullptr;  ///< Null if there are three terms.
  TooWide::Cause cause = TooWide::kInputs;
  u8 pair = 0;             ///< In `TooWide::of_first`.
  bool is_second = false;  ///< Of its pair. The first has been converted already.

  void declare(auto& access) const {
    access.reads(guard.word, tensor);
    access.writes(terms, row_scales, too_wide);
  }
};

struct SumPartsConfig {
  static constexpr const char* kSource = "cuda/kernels/passes/sum_parts.cu";
  static constexpr const char* kEntry = "rapt_sum_parts";
  static constexpr int kThreads = 256;
  int lanes = 1;      ///< For each element: 1, or 32 where partial sums far outnumber elements.
  int scattered = 0;  ///< 1 if it rounds `table`, and has no other partial sums.
};

struct SumPartsParams {
  Guard guard;
  const float* partials = nullptr;
  int count = 0;
  i64 partial_stride = 0;
  i64 element_stride = 0;
  Strided sum;
  Shape shape;
  ScatterSum table;

  void declare(auto& access) const {
    access.reads(guard.word, partials, table.data);
    access.writes(sum);
  }
};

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
    access.writes(merge.merged.out, merge.merged.lse, merge.merged.residual, table);
    for (const MergeTensors& partial : partials) {
      access.reads(partial.out, partial.lse, partial.residual);
      access.writes(partial.dout, partial.dlse);
    }
  }
};

}  // namespace rapt::cuda
