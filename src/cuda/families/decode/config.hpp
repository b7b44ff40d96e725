// Configurations and launch parameters of the decode kernels, for host and device.
#pragma once

#include "cuda/kernels/mma_sync/operand_shape.hpp"
#include "rules/pages.hpp"

namespace rapt::cuda::decode {

/// See attend.cu for how the warps divide a tile into rows, columns and slices of keys.
struct Config {
  static constexpr const char* kSource = "cuda/families/decode/attend.cu";
  static constexpr const char* kEntry = "rapt_decode";
  static constexpr int kFewestWarps = 4;
  static constexpr int kSequenceBytes = 96;

  ScoreOptions scores;  ///< Its type is that of q.
  int head_dim = 0;
  int value_dim = 0;
  int row_warps = 1;
  int column_warps = 1;
  int shares_rows = 0;  ///< The values are the first columns of the keys, and one tile holds both.
  int slice_keys = 0;   ///< In one mainloop iteration.
  int stages = 0;
  int float32_rows = 0;  ///< Only for float32, whose tiles have up to 16 rows: a power of two.
  bool fp8 = false;      ///< K and V.
  bool paged = false;
  bool varlen = false;
  bool read_once = false;  ///< K and V are not worth keeping in L2.

  [[nodiscard]] constexpr int warps() const { return max(slice_warps(), int{kFewestWarps}); }
  [[nodiscard]] constexpr int threads() const { return 32 * warps(); }
  [[nodiscard]] constexpr bool float32() const { return float32_rows > 0; }
  [[nodiscard]] constexpr int slice_warps() const { return row_warps * column_warps; }
  [[nodiscard]] constexpr int slices() const { return warps() / slice_warps(); }
  [[nodiscard]] constexpr int rows() const { return float32() ? float32_rows : 16 * row_warps; }
  [[nodiscard]] constexpr int keys() const { return slices() * slice_keys; }

  [[nodiscard]] constexpr int element_bytes() const { return fp8 ? 1 : float32() ? 4 : 2; }
  /// Tiles are measured in 16-bit words.
  [[nodiscard]] constexpr int words(int dim) const { return dim * element_bytes() / 2; }
  [[nodiscard]] constexpr int warp_words(int dim) const {
    return round_up(ceil_div(words(dim), column_warps), 16);
  }
  [[nodiscard]] constexpr int warp_columns(int dim) const {
    return warp_words(dim) * 2 / element_bytes();
  }
  [[nodiscard]] constexpr TileShape padded(int dim) const {
    return TileShape::of(slice_keys, column_warps * warp_words(dim));
  }

  /// K and V have the same panels, so that a thread loads the same rows of both.
  [[nodiscard]] constexpr portable::OperandShape operand(int dim) const {
    TileShape tile = padded(dim);
    tile.span = max(padded(head_dim).span, padded(value_dim).span);
    return {tile, words(dim)};
  }
  /// Has every column that either GEMM reads, in the widest panels.
  [[nodiscard]] constexpr portable::OperandShape shared_operand() const {
    const int columns = max(padded(head_dim).columns, padded(value_dim).columns);
    return {TileShape::of(slice_keys, round_up(columns, 64)), words(head_dim)};
  }
  [[nodiscard]] constexpr portable::OperandShape k() const {
    return shares_rows != 0 ? shared_operand() : operand(head_dim);
  }
  [[nodiscard]] constexpr portable::OperandShape v() const {
    return shares_rows != 0 ? shared_operand() : operand(value_dim);
  }
  [[nodiscard]] constexpr int v_offset() const { return shares_rows != 0 ? 0 : k().bytes(); }
  [[nodiscard]] constexpr int stage_bytes() const { return v_offset() + v().bytes(); }

  /// The epilogue reuses the pipelines' memory for each slice's rows: the output in fp32, then the
  /// row's `PartialStats`. The pitch puts neighbouring rows in different banks.
  [[nodiscard]] constexpr int result_columns() const {
    return column_warps * warp_columns(value_dim);
  }
  [[nodiscard]] constexpr int result_pitch() const { return 4 * (result_columns() + 8); }

  /// Q, the scores, the probabilities and a factor for each row: see float32_gemms.cuh.
  [[nodiscard]] constexpr int float32_warp_bytes() const {
    return float32() ? 4 * (rows() * (warp_columns(head_dim) + 2 * slice_keys) + 16) : 0;
  }

  struct SharedMap {
    u32 pipelines;
    u32 partial_scores;  ///< Each warp's Q K^T, if it has only some of the columns.
    u32 sequences;       ///< Each warp's copy of the current `SequenceWork`.
    u32 float32;
    u32 end;
  };

  [[nodiscard]] constexpr SharedMap shared_map() const {
    SharedCarver memory;
    return {memory.bytes(slices() * max(stages * stage_bytes(), rows() * result_pitch())),
            memory.bytes(column_warps > 1 ? warps() * 16 * slice_keys * 4 : 0),
            memory.bytes(warps() * kSequenceBytes), memory.bytes(warps() * float32_warp_bytes()),
            memory.bytes(0)};
  }
  [[nodiscard]] constexpr int shared_bytes() const { return static_cast<int>(shared_map().end); }
};

struct CombineConfig {
  static constexpr const char* kSource = "cuda/families/decode/combine.cu";
  static constexpr const char* kEntry = "rapt_decode_combine";
  static constexpr int kThreads = 128;
  static constexpr int kSplitsInFlight = 6;  ///< For each lane.
  int lanes = 1;  ///< That divide the splits of the same four columns. A power of two.
  int float32 = 0;
};

inline constexpr int kMaxFixedSplits = 16;

/// How the iterations of all work tiles are divided among the CTAs: see scheduler.cuh.
struct StreamKSchedule {
  int partitions = 0;
  int head_tiles = 1;  ///< That divide each GQA group. A partition has a CTA for each.
  int heads = 1;       ///< Query heads in a head tile.
  int queries = 1;     ///< In a work tile.
  // Costs and sizes, in mainloop iterations.
  int tile_overhead = 0;  ///< Of a work tile's prologue and epilogue.
  int min_tile_cost = 0;
  int min_partition = 1;
  /// If not 0, work tiles are split by their own length alone, into splits of at least this size.
  int fixed_split = 0;
  int max_splits = 1;  ///< Of one work tile.
  /// Longer sequences, and rows that no sequence uses, are left to another kernel. If 0, none are.
  int most_queries = 0;
  int fewest_queries = 0;  ///< Shorter sequences have been done by an earlier launch.

  /// The room for `CombineTask`s. With fixed splits each sequence may have one split work tile.
  /// Otherwise at most one starts in each partition.
  [[nodiscard]] constexpr int tasks(int sequences) const {
    return max_splits == 1 ? 0 : fixed_split > 0 ? sequences : partitions;
  }
  [[nodiscard]] constexpr i64 partials(int sequences) const {
    return i64{tasks(sequences)} * (fixed_split > 0 ? max_splits : 2);
  }
  /// The index of a split's result in `Partials`. A partition leaves at most two: one for a work
  /// tile that began earlier, and one for a work tile that it begins.
  [[nodiscard]] constexpr i64 partial(int task, int split_index) const {
    if (fixed_split > 0) return i64{task} * max_splits + split_index;
    return task + (split_index == 0 ? partitions : split_index);
  }
};

/// The rows of q and of the results that a work tile covers.
struct WorkTileRows {
  BatchIndex batch;
  int first = 0;
  int count = 0;
};

struct alignas(16) CombineTask {
  WorkTileRows rows;
  int splits = 0;  ///< 0 if there is nothing to combine.
};

/// A row's softmax statistics over some of its keys.
struct alignas(8) PartialStats {
  float max = -kInfinity;  ///< The running row maximum: see tiles/softmax.cuh.
  float sum = 0;

  /// Stands for a sequence with a bad page.
  static constexpr PartialStats bad() { return {.sum = -1}; }
  [[nodiscard]] constexpr bool is_bad() const { return sum < 0; }
};

/// The workspace between the two kernels.
struct Partials {
  CombineTask* tasks = nullptr;
  PartialStats* stats = nullptr;  ///< By partial result, query and head.
  float* out = nullptr;           ///< Likewise, then by column. Normalised.
};

struct Params {
  StreamKSchedule schedule;
  int heads = 0;
  int group = 1;
  int value_dim = 0;
  int tasks_per_warp = 1;  ///< In the combine kernel.
  Partials partials;
  int* status = nullptr;
  BatchLayout batch;
  Strided q;
  Strided k;
  Strided v;
  PageTable pages;
  Strided out;
  Strided residual;
  Strided lse;
  Strided descale[3];
  ScoreParams scores;
  Strided max_scores;

  /// The row of `Partials::stats` and `Partials::out`.
  [[nodiscard]] constexpr i64 partial_row(i64 partial, int query, int head) const {
    return (partial * schedule.queries + query) * heads + head;
  }

  void declare(auto& access) const {
    scores.declare(access);
    access.reads(batch, q, k, v, pages, descale);
    access.writes(partials.tasks, partials.stats, partials.out, status, out, residual, lse,
                  max_scores);
  }
};

}  // namespace rapt::cuda::decode
