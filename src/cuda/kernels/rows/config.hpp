// The row kernels' compile-time configuration and launch parameters. mainloop.cuh has the design.
#pragma once

#include "cuda/kernels/static_schedule.hpp"
#include "rules/rows.hpp"

namespace rapt::cuda {

inline constexpr int kVectorBytes = 16;

enum class RowKernel : u8 {
  softmax_forward,
  softmax_backward,
  norm_forward,
  norm_backward,
  rotary,  ///< Without a norm, it is its own backward pass.
  rotary_norm_backward,
  cross_entropy_forward,
  cross_entropy_backward,
};

/// A row too wide for a cluster's registers takes two launches, with a CTA for each segment of it.
enum class RowPass : u8 {
  single,
  reduce,  ///< Only writes each segment's partial result to the workspace.
  apply,   ///< Reads the row again, combines those partials and writes the results.
};

struct RowTiling {
  int row_threads = 1;  ///< A CTA's threads on one row: a power of two up to 32, or whole warps.
  int cta_rows = 1;     ///< Rows that a CTA holds at once. It is 1 if `row_threads` is over 32.
  int vectors = 1;      ///< 16-byte vectors that each thread holds.
  int cluster = 1;      ///< CTAs on one row.
  /// Pipeline stages of a persistent CTA. 0: the CTA takes one work tile and exits.
  int stages = 0;
  int ctas_per_sm = 1;  ///< The occupancy wanted, which sets the limit on registers.
};

/// The operands whose layout rules out vector accesses, so that they move element by element.
struct Elementwise {
  bool values = false;
  bool dy = false;
  bool result = false;
  bool auxiliary = false;  ///< The mask, or a norm's parameters.
  bool addend = false;
  bool sum = false;

  bool operator==(const Elementwise&) const = default;
};

/// In a call that mixes float32 with a 16-bit type, the operands that have the latter. A vector
/// then has four columns, and 8 bytes of these, so that every access of a warp stays contiguous.
struct Narrow {
  Scalar type = Scalar::float32;
  bool values = false;
  bool dy = false;
  bool result = false;
  bool addend = false;
  bool sum = false;
};

/// Where a channel finds the other of its pair. Unless that is `elements`, a vector's channels all
/// turn or all stay.
enum class PartnerSource : u8 {
  elements,   ///< In memory, one at a time.
  vectors,    ///< In memory, where a vector's partners fill one vector.
  registers,  ///< In the same vector if interleaved, else half of the turning vectors away.
};

struct RotaryFeatures {
  Scalar table_type = Scalar::float32;
  bool normalises = false;
  bool interleaved = false;
  PartnerSource partners = PartnerSource::elements;
  u8 turning_vectors = 0;         ///< A thread's later vectors have no channel that turns.
  bool tables_in_chunks = false;  ///< A vector's angles are read together.
};

struct LossFeatures {
  bool softcap = false;
  bool smoothing = false;
};

struct RowsConfig {
  RowTiling tiling;
  /// 1 if unaligned rows share a warp and their results are contiguous. See `EdgeJoiner`.
  int joins_edges = 0;
  RowKernel kernel = RowKernel::softmax_forward;
  RowPass pass = RowPass::single;
  Scalar type = Scalar::float32;  ///< Of the operands with the shape of x, but for `narrow` ones.
  bool unaligned = false;         ///< The width is not a whole number of vectors.
  Elementwise elementwise;
  bool multi_axis = false;  ///< The rows of x, y or a gradient are not all the same distance apart.

  RotaryFeatures rotary;
  LossFeatures loss;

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
  bool from_output = false;  ///< Backward reads y in place of x.

  Narrow narrow;
  bool has_addend = false;
  bool has_sum = false;
  bool has_scale = false;
  bool has_shift = false;
  Scalar scale_type = Scalar::float32;
  Scalar shift_type = Scalar::float32;
  bool scale_gradient = false;
  bool shift_gradient = false;

  static constexpr int kPartialBytes = 16;
  static constexpr int kMaxWarps = 32;
  static constexpr int kMaxCluster = 8;

  [[nodiscard]] constexpr bool backward() const {
    return kernel == RowKernel::softmax_backward || kernel == RowKernel::norm_backward ||
           kernel == RowKernel::rotary_norm_backward;
  }
  [[nodiscard]] constexpr bool sums_columns() const {
    return weight_gradient || bias_gradient || scale_gradient || shift_gradient;
  }
  /// Whether each sample has groups of CTAs of its own, to which its scale and shift are constants.
  [[nodiscard]] constexpr bool by_sample() const {
    return has_scale || has_shift || scale_gradient || shift_gradient;
  }
  /// Whether a persistent thread keeps something for each of its columns from row to row.
  [[nodiscard]] constexpr bool keeps_columns() const {
    return has_weight || has_bias || sums_columns() || by_sample();
  }
  [[nodiscard]] constexpr Scalar type_of(bool is_narrow) const {
    return is_narrow ? narrow.type : type;
  }
  [[nodiscard]] constexpr int threads() const { return tiling.row_threads * tiling.cta_rows; }
  [[nodiscard]] constexpr int vector_columns() const { return kVectorBytes / bytes_of(type); }
  [[nodiscard]] constexpr int segment_columns() const {
    return tiling.row_threads * tiling.vectors * vector_columns();
  }

  // Shared memory holds the warps' partials, the cluster's partials and their mbarrier (each
  // double-buffered), then the pipeline's stages, which the column sums reuse at the end.
  static constexpr int kClusterPartialsAt = 2 * kMaxWarps * kPartialBytes;
  static constexpr int kBarriersAt = kClusterPartialsAt + 2 * kMaxCluster * kPartialBytes;

  [[nodiscard]] constexpr int pipeline_at() const {
    return tiling.row_threads > 32 ? kBarriersAt + 128 : 0;
  }
  [[nodiscard]] constexpr int operand_bytes(bool is_narrow) const {
    return threads() * tiling.vectors * kVectorBytes / (is_narrow ? 2 : 1);
  }
  // A stage starts with the values.
  [[nodiscard]] constexpr int dy_at() const { return operand_bytes(narrow.values); }
  [[nodiscard]] constexpr int addend_at() const {
    return dy_at() + (backward() ? operand_bytes(narrow.dy) : 0);
  }
  [[nodiscard]] constexpr int statistics_at() const {
    return addend_at() + (has_addend ? operand_bytes(narrow.addend) : 0);
  }
  [[nodiscard]] constexpr int stage_bytes() const {
    const int statistics = kernel == RowKernel::norm_backward ? sizeof(RowStatistics) : 0;
    return statistics_at() + threads() * statistics;
  }
  [[nodiscard]] constexpr int shared_bytes() const {
    return pipeline_at() + tiling.stages * stage_bytes();
  }
};

/// The grid is `groups` times `segments` CTAs. A group is the CTAs that work on the same rows.
struct RowsParams {
  RowRule rule;
  RowOperands operands;
  RowMap order;
  StaticSchedule groups;  ///< Gives each group its work tiles, of `cta_rows` rows each.
  int segments = 1;
  void* partials = nullptr;      ///< (rows, segments), for a row in two passes.
  float* weight_sums = nullptr;  ///< (groups, width): each group's partial gradient.
  float* bias_sums = nullptr;
  float* scale_sums = nullptr;
  float* shift_sums = nullptr;
  /// With `RowsConfig::by_sample`, the grid repeats for each sample, which has this many groups.
  u32 sample_groups = 0;

  void declare(auto& access) const {
    const auto& [values, dy, result, mask, weight, bias, statistics, addend, sum, scale, shift] =
        operands;
    access.reads(values.data, dy.data, mask.data, weight.data, bias.data, addend.data, scale.data,
                 shift.data);
    access.writes(result.data, sum.data, partials, weight_sums, bias_sums, scale_sums, shift_sums);
    const bool backward = dy.data != nullptr;
    backward ? access.reads(statistics) : access.writes(statistics);
  }
};

/// The kernel that adds up the groups' partial gradients of a norm's parameters.
struct ColumnSumsConfig {
  static constexpr const char* kSource = "cuda/kernels/rows/column_sums.cu";
  static constexpr const char* kEntry = "rapt_column_sums";
  static constexpr int kColumns = 32;  ///< For each CTA.

  int warps = 1;      ///< Each sums some of the groups.
  int by_sample = 0;  ///< 1 for the scale and the shift, which have a row for each sample.

  [[nodiscard]] constexpr int threads() const { return warps * kColumns; }
  [[nodiscard]] constexpr int shared_bytes() const { return threads() * 4; }
};

struct ColumnSumsParams {
  struct Gradient {
    const float* sums = nullptr;  ///< (samples, groups, width).
    RowTensor result;
  };

  Gradient gradients[2];
  int groups = 0;
  int width = 0;
  u32 samples = 1;

  void declare(auto& access) const {
    for (const Gradient& gradient : gradients) {
      access.reads(gradient.sums);
      access.writes(gradient.result.data);
    }
  }
};

}  // namespace rapt::cuda
