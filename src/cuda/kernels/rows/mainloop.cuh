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

/// An input that has the shape of x, and lies `kAt` bytes into a stage. If it is elementwise, it
/// bypasses the pipeline.
template <bool kNarrow, bool kElementwise, int kAt>
class StagedInput {
 public:
  static constexpr Scalar kType = kConfig.type_of(kNarrow);
  using Fragment = RowFragment<kType>;

  static RAPT_INLINE void fetch(u32 stage, const RowTensor& tensor, const RowSlice& slice) {
    if (!kPipelined) return;
    for_each_read<kType>(tensor, slice, [&](int vector, const u8* address) {
      ptx::cp_async<Fragment::kBytesInVector>(address_of(stage, vector), address);
    });
  }

  static RAPT_INLINE Fragment read(u32 stage, const RowTensor& tensor, const RowSlice& slice) {
    if (!kPipelined) return load_main<kElementwise, kType>(tensor, slice);
    Fragment result;
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      if constexpr (kNarrow) {
        float low, high;
        ptx::ld_shared_v2(address_of(stage, vector), low, high);
        result.set(vector, Chunk<2>{{__float_as_uint(low), __float_as_uint(high)}});
      } else {
        result.set(vector, ptx::ld_shared_v4(address_of(stage, vector)));
      }
    }
    return result;
  }

 private:
  static constexpr bool kPipelined = kStages > 0 && !kElementwise;

  static RAPT_INLINE u32 address_of(u32 stage, int vector) {
    return stage + kAt + (vector * kThreads + threadIdx.x) * Fragment::kBytesInVector;
  }
};

using Values = StagedInput<kConfig.narrow.values, kConfig.elementwise.values, 0>;
using Dy = StagedInput<kConfig.narrow.dy, kConfig.elementwise.dy, kConfig.dy_at()>;
using Addend = StagedInput<kConfig.narrow.addend, kConfig.elementwise.addend, kConfig.addend_at()>;

/// What is read for one row. A forward pass has no `dy` and no `statistics`.
struct RowInputs {
  Values::Fragment values;
  Dy::Fragment dy;
  RowStatistics statistics;
  Addend::Fragment addend;
};

/// One thread's part of one pipeline stage.
class Stage {
 public:
  RAPT_INLINE explicit Stage(int index)
      : base_(ptx::dynamic_shared() + kConfig.pipeline_at() + index * kConfig.stage_bytes()) {}

  RAPT_INLINE void fetch(const RowOperands& operands, const RowSlice& slice) const {
    Values::fetch(base_, operands.values, slice);
    if (kConfig.backward()) Dy::fetch(base_, operands.dy, slice);
    if (kConfig.has_addend) Addend::fetch(base_, operands.addend, slice);
    if (kHasStatistics && slice.width > 0) {
      ptx::cp_async<sizeof(RowStatistics)>(statistics_address(), operands.statistics + slice.row);
    }
    ptx::cp_async_commit();
  }

  /// Takes from global memory whatever the stage does not hold.
  [[nodiscard]] RAPT_INLINE RowInputs read(const RowOperands& operands,
                                           const RowSlice& slice) const {
    RowInputs inputs;
    inputs.values = Values::read(base_, operands.values, slice);
    if (kConfig.backward()) inputs.dy = Dy::read(base_, operands.dy, slice);
    if (kConfig.has_addend) inputs.addend = Addend::read(base_, operands.addend, slice);
    if (kHasStatistics && kStages > 0) {
      ptx::ld_shared_v2(statistics_address(), inputs.statistics.mean,
                        inputs.statistics.inverse_deviation);
    } else if (kHasStatistics && slice.width > 0) {
      inputs.statistics = operands.statistics[slice.row];
    }
    return inputs;
  }

 private:
  static constexpr bool kHasStatistics = kConfig.kernel == RowKernel::norm_backward;

  [[nodiscard]] RAPT_INLINE u32 statistics_address() const {
    return base_ + kConfig.statistics_at() + threadIdx.x * u32{sizeof(RowStatistics)};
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
      return RowSlice(params, coord, position < end ? position : positions(params));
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

inline constexpr Scalar kSumType = kConfig.type_of(kConfig.narrow.sum);

/// As `store_result`, for a norm's second result.
template <class Value>
RAPT_INLINE void store_sum(const RowOperands& operands, const RowSlice& slice, Value value) {
  store_result<kConfig.elementwise.sum, kSumType>(operands.sum, slice, value);
}

/// A norm's parameters at a thread's columns. A persistent thread loads them once, so the host
/// gives it rows of one misalignment and one sample. Any other loads them when it needs them, in
/// `prepare`.
class Parameters {
 public:
  RAPT_INLINE Parameters(const RowsParams& params, const ThreadCoord& coord)
      : sample_(coord.sample) {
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

  /// value * (1 + scale).
  [[nodiscard]] RAPT_INLINE float scaled(float value, int vector, int element) const {
    return kConfig.has_scale ? value * (1 + scale_.at(vector, element)) : value;
  }

  [[nodiscard]] RAPT_INLINE float shifted(float value, int vector, int element) const {
    return kConfig.has_shift ? value + shift_.at(vector, element) : value;
  }

 private:
  RAPT_INLINE void load(const RowOperands& operands, const RowSlice& slice) {
    if constexpr (kConfig.has_weight) load(weight_, operands.weight, 0, slice);
    if constexpr (kConfig.has_bias) load(bias_, operands.bias, 0, slice);
    if constexpr (kConfig.has_scale) {
      load(scale_, operands.scale, operands.scale.rows(sample_), slice);
    }
    if constexpr (kConfig.has_shift) {
      load(shift_, operands.shift, operands.shift.rows(sample_), slice);
    }
  }

  template <Scalar kType>
  static RAPT_INLINE void load(RowFragment<kType>& fragment, const RowTensor& tensor, i64 offset,
                               const RowSlice& slice) {
    u8* row = static_cast<u8*>(tensor.data) + offset * bytes_of(kType);
    fragment = load_auxiliary<kType>(row, tensor.column, slice);
  }

  int sample_;
  RowFragment<kConfig.weight_type> weight_;
  RowFragment<kConfig.bias_type> bias_;
  RowFragment<kConfig.scale_type> scale_;
  RowFragment<kConfig.shift_type> shift_;
};

}  // namespace rapt::cuda
