// The mainloop of the row kernels: read a row into registers, all-reduce, write the row.
//
// The kernels are bound by memory, so they read each element once. As in QuACK, a short row goes to
// a few lanes of a warp, a long one to a CTA, and a longer one to a cluster. Rapt adds vector
// accesses for any width (slice.cuh). All warps have the same role; config.hpp maps shared memory.
//
// Most CTAs take one work tile and exit, and occupancy hides their latency. A CTA is persistent if
// it keeps the weight, the bias or their gradients in registers, or is too large to share its SM.
// It then prefetches rows through a cp.async pipeline, which needs no barrier, since each thread
// reads back only what it copied itself.
#pragma once

#include "cuda/kernels/rows/fragment.cuh"
#include "cuda/kernels/rows/reducer.cuh"

namespace rapt::cuda {

inline constexpr bool kWritesResults = kConfig.pass != RowPass::reduce;

/// What is read for one row. A forward pass has only `values`.
struct RowInputs {
  MainFragment values;
  MainFragment dy;
  RowStatistics statistics;
};

/// One thread's part of one pipeline stage. Elementwise tensors bypass the pipeline.
class Stage {
 public:
  RAPT_INLINE explicit Stage(int index)
      : base_(ptx::dynamic_shared() + kConfig.pipeline_at() + index * kConfig.stage_bytes()) {}

  RAPT_INLINE void fetch(const RowOperands& operands, const RowSlice& slice) const {
    if (kPipelinesValues) fetch(operands.values, slice, 0);
    if (kPipelinesDy) fetch(operands.dy, slice, 1);
    if (kHasStatistics && slice.width > 0) {
      ptx::cp_async<sizeof(RowStatistics)>(statistics_address(), operands.statistics + slice.row);
    }
    ptx::cp_async_commit();
  }

  /// Takes from global memory whatever the stage does not hold.
  [[nodiscard]] RAPT_INLINE RowInputs read(const RowOperands& operands,
                                           const RowSlice& slice) const {
    RowInputs inputs;
    inputs.values =
        kPipelinesValues ? read(0) : load_main<kConfig.elementwise.values>(operands.values, slice);
    if (kConfig.backward()) {
      inputs.dy = kPipelinesDy ? read(1) : load_main<kConfig.elementwise.dy>(operands.dy, slice);
    }
    if (kHasStatistics && kStages > 0) {
      ptx::ld_shared_v2(statistics_address(), inputs.statistics.mean,
                        inputs.statistics.inverse_deviation);
    } else if (kHasStatistics && slice.width > 0) {
      inputs.statistics = operands.statistics[slice.row];
    }
    return inputs;
  }

 private:
  static constexpr bool kPipelinesValues = kStages > 0 && !kConfig.elementwise.values;
  static constexpr bool kPipelinesDy = kStages > 0 && kConfig.backward() && !kConfig.elementwise.dy;
  static constexpr bool kHasStatistics = kConfig.kernel == RowKernel::norm_backward;

  [[nodiscard]] RAPT_INLINE u32 address_of(int operand, int vector) const {
    return base_ + operand * kConfig.operand_bytes() +
           (vector * kThreads + threadIdx.x) * kVectorBytes;
  }

  [[nodiscard]] RAPT_INLINE u32 statistics_address() const {
    return base_ + 2 * kConfig.operand_bytes() + threadIdx.x * u32{sizeof(RowStatistics)};
  }

  RAPT_INLINE void fetch(const RowTensor& tensor, const RowSlice& slice, int operand) const {
    for_each_read(tensor, slice, [&](int vector, const u8* address) {
      ptx::cp_async<kVectorBytes>(address_of(operand, vector), address);
    });
  }

  [[nodiscard]] RAPT_INLINE MainFragment read(int operand) const {
    MainFragment result;
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      result.set(vector, ptx::ld_shared_v4(address_of(operand, vector)));
    }
    return result;
  }

  u32 base_;
};

/// Calls `body(slice, inputs)` for each of this thread's rows, equally often throughout a group.
template <class Body>
RAPT_INLINE void for_each_row(const RowsParams& params, const ThreadCoord& coord, Body body) {
  if constexpr (kStages == 0) {
    const RowSlice slice(params, coord, coord.first_position());
    body(slice, Stage(0).read(params.operands, slice));
  } else {
    const i64 stride = i64{params.groups.stride(coord.group)} * kCtaRows;
    const i64 end = params.groups.end(coord.group) * kCtaRows;
    const auto slice_at = [&](i64 position) {
      return RowSlice(params, coord, position < end ? position : params.rule.rows);
    };
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      Stage(stage).fetch(params.operands, slice_at(coord.first_position() + stage * stride));
    }
    int stage = 0;
#pragma unroll 1
    for (i64 position = coord.first_position(); position < end; position += stride) {
      const RowSlice slice(params, coord, position);
      ptx::cp_async_wait<kStages - 1>();
      const RowInputs inputs = Stage(stage).read(params.operands, slice);
      Stage(stage).fetch(params.operands, slice_at(position + kStages * stride));
      stage = stage + 1 == kStages ? 0 : stage + 1;
      body(slice, inputs);
    }
  }
}

/// A norm's weight and bias at a thread's columns. A persistent thread loads them once, so the host
/// gives it rows of one misalignment. Any other loads them when it needs them, in `prepare`.
class Parameters {
 public:
  RAPT_INLINE Parameters(const RowsParams& params, const ThreadCoord& coord) {
    if (kStages > 0) load(params.operands, RowSlice(params, coord, coord.first_position()));
  }

  RAPT_INLINE void prepare(const RowOperands& operands, const RowSlice& slice) {
    if (kStages == 0) load(operands, slice);
  }

  [[nodiscard]] RAPT_INLINE float weight(int vector, int element) const {
    return kConfig.has_weight ? weight_.at(vector, element) : 1.0F;
  }

  [[nodiscard]] RAPT_INLINE float bias(int vector, int element) const {
    return kConfig.has_bias ? bias_.at(vector, element) : 0.0F;
  }

 private:
  RAPT_INLINE void load(const RowOperands& operands, const RowSlice& slice) {
    if constexpr (kConfig.has_weight) {
      weight_ = load_auxiliary<kConfig.weight_type>(static_cast<u8*>(operands.weight.data),
                                                    operands.weight.column, slice);
    }
    if constexpr (kConfig.has_bias) {
      bias_ = load_auxiliary<kConfig.bias_type>(static_cast<u8*>(operands.bias.data),
                                                operands.bias.column, slice);
    }
  }

  RowFragment<kConfig.weight_type> weight_;
  RowFragment<kConfig.bias_type> bias_;
};

}  // namespace rapt::cuda
