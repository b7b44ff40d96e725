// What the host tells the row kernels: at compile time, and with each launch.
#pragma once

#include "cuda/kernels/static_schedule.hpp"
#include "rules/rows.hpp"

namespace rapt::cuda {

inline constexpr int kPacketBytes = 16;

enum class RowKernel : u8 { softmax_forward, softmax_backward, norm_forward, norm_backward };

/// A row too wide for one team takes two launches, each with a block for every segment of it.
enum class RowPass : u8 {
  whole,
  summarise,  ///< Writes each segment's summary to the workspace, and nothing else.
  finish,     ///< Reads the row again, merges its summaries and writes the results.
};

/// How rows are dealt to threads.
struct RowTiling {
  int lanes = 1;    ///< Threads of one block on one row: a power of two up to 32, or whole warps.
  int teams = 1;    ///< Rows that a block holds at once. It is 1 if `lanes` is over 32.
  int packets = 1;  ///< For each thread.
  int cluster = 1;  ///< Blocks on one row.
  /// Rows that a team fetches ahead, as it takes one after another. 0: a team takes a single row.
  int depth = 0;
  int blocks = 1;  ///< Meant to share a multiprocessor. This sets the limit on registers.

  bool operator==(const RowTiling&) const = default;
};

/// The operands whose layout rules out wide accesses, and which are moved element by element.
struct Scattered {
  bool values = false;
  bool dy = false;
  bool result = false;
  bool side = false;  ///< The mask, or the parameters.

  bool operator==(const Scattered&) const = default;
};

struct RowsConfig {
  RowTiling tiling;
  RowKernel kernel = RowKernel::softmax_forward;
  RowPass pass = RowPass::whole;
  Scalar type = Scalar::float32;
  bool varlen = false;  ///< The width is not a whole number of packets.
  Scattered scattered;
  bool uneven = false;  ///< The rows of x, y or a gradient are not all the same distance apart.

  bool causal = false;
  bool has_mask = false;
  bool mask_order = false;  ///< Rows are taken in the order of `RowsParams::order`.

  bool centred = false;  ///< Layer norm, not RMS norm.
  bool has_weight = false;
  bool has_bias = false;
  Scalar weight_type = Scalar::float32;
  Scalar bias_type = Scalar::float32;
  bool weight_gradient = false;
  bool bias_gradient = false;
  bool from_output = false;

  static constexpr int kSummaryBytes = 16;
  static constexpr int kMaxWarps = 32;
  static constexpr int kMaxCluster = 8;

  [[nodiscard]] constexpr bool backward() const {
    return kernel == RowKernel::softmax_backward || kernel == RowKernel::norm_backward;
  }
  [[nodiscard]] constexpr bool sums_columns() const { return weight_gradient || bias_gradient; }
  /// Whether a team that stays holds something for each column, from one row to the next.
  [[nodiscard]] constexpr bool keeps_columns() const {
    return has_weight || has_bias || sums_columns();
  }
  [[nodiscard]] constexpr int threads() const { return tiling.lanes * tiling.teams; }
  [[nodiscard]] constexpr int packet_columns() const { return kPacketBytes / bytes_of(type); }
  [[nodiscard]] constexpr int segment_columns() const {
    return tiling.lanes * tiling.packets * packet_columns();
  }

  // Shared memory holds, in this order: two rounds of summaries from warps, two from blocks, the
  // mbarriers of those two, and the ring of rows fetched ahead. Column sums reuse the ring.
  static constexpr int kBlockSummariesAt = 2 * kMaxWarps * kSummaryBytes;
  static constexpr int kBarriersAt = kBlockSummariesAt + 2 * kMaxCluster * kSummaryBytes;

  [[nodiscard]] constexpr int ring_at() const { return tiling.lanes > 32 ? kBarriersAt + 128 : 0; }
  [[nodiscard]] constexpr int tile_bytes() const {
    return threads() * tiling.packets * kPacketBytes;
  }
  [[nodiscard]] constexpr int stage_bytes() const {
    const int statistics = kernel == RowKernel::norm_backward ? sizeof(RowStatistics) : 0;
    return (backward() ? 2 : 1) * tile_bytes() + threads() * statistics;
  }
  [[nodiscard]] constexpr int shared_bytes() const {
    return ring_at() + tiling.depth * stage_bytes();
  }
};

/// The grid is `groups` times `segments` blocks. A group is the blocks that share their rows.
struct RowsParams {
  RowRule rule;
  RowOperands operands;
  RowMap order;
  StaticSchedule groups;  ///< Its blocks are groups, and an item is a row for each of their teams.
  int segments = 1;
  void* summaries = nullptr;     ///< (rows, segments), for a row in two passes.
  float* weight_sums = nullptr;  ///< (groups, width): each group's share of the gradient.
  float* bias_sums = nullptr;

  void declare(auto& access) const {
    const auto& [values, dy, result, mask, weight, bias, statistics] = operands;
    access.reads(values.data, dy.data, mask.data, weight.data, bias.data);
    access.writes(result.data, summaries, weight_sums, bias_sums);
    const bool backward = dy.data != nullptr;
    backward ? access.reads(statistics) : access.writes(statistics);
  }
};

/// The kernel that adds up the groups' shares of the parameter gradients.
struct ColumnSumsConfig {
  static constexpr const char* kSource = "cuda/kernels/rows/column_sums.cu";
  static constexpr const char* kEntry = "rapt_column_sums";
  static constexpr int kColumns = 32;  ///< For each block.

  int slices = 1;  ///< Warps in a block, each of which takes a share of the groups.

  [[nodiscard]] constexpr int threads() const { return slices * kColumns; }
  [[nodiscard]] constexpr int shared_bytes() const { return threads() * 4; }
};

struct ColumnSumsParams {
  struct Job {
    const float* sums = nullptr;  ///< (groups, width).
    void* result = nullptr;
    i64 stride = 0;
    Scalar type = Scalar::float32;
  };

  Job jobs[2];
  int groups = 0;
  int width = 0;

  void declare(auto& access) const {
    for (const Job& job : jobs) {
      access.reads(job.sums);
      access.writes(job.result);
    }
  }
};

}  // namespace rapt::cuda
