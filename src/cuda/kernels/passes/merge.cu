// Merges partial results of attention, forward or backward: see rules/merge.hpp. Forward does the
// work of Flash-Decoding's combine kernel, but on the caller's tensors, whose types are read at run
// time. It uses no shared memory and no barriers.
//
// Four neighbouring threads take a row, and each computes the row's weights for itself. With so few
// threads to a row, that costs little beside the memory traffic. A thread keeps four vectors in
// flight, and the four threads cover 128 columns with them.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/passes/elements.cuh"
#include "cuda/kernels/ptx/memory.cuh"
#include "cuda/kernels/tiles/residual.cuh"
#include "rules/floats.hpp"

namespace rapt::cuda {
namespace {

constexpr auto kConfig = RAPT_CONFIG(MergeResultsConfig);
constexpr int kRowThreads = MergeResultsConfig::kRowThreads;
constexpr int kWidth = kConfig.width;
constexpr int kVectors = 4;
constexpr int kValues = kVectors * kWidth;
constexpr int kVectorPitch = kRowThreads * kWidth;

template <class Body>
RAPT_INLINE void with_type(const Strided& tensor, Body body) {
  if (tensor.type == Scalar::float32) return body.template operator()<Scalar::float32>();
  if (tensor.type == Scalar::float16) return body.template operator()<Scalar::float16>();
  body.template operator()<Scalar::bfloat16>();
}

/// One thread's columns of a row: `kVectors` vectors from `first` on, `kVectorPitch` columns apart.
struct Columns {
  const MergeRow& row;
  int first;
  int end;

  /// Calls `access(address, i, exists)` for each load or store, whose first value is the i-th.
  template <Scalar kType, class Access>
  RAPT_INLINE void for_each_access(const Strided& tensor, Access access) const {
    const i64 stride = kWidth == 1 ? tensor.column : 1;
    auto* const start = tensor.at<FloatBits<kType>>(row.offset(tensor) + first * stride);
#pragma unroll
    for (int i = 0; i < kValues; i += min(kWidth, 16 / bytes_of(kType))) {
      const int column = i / kWidth * kVectorPitch + i % kWidth;
      access(start + column * stride, i, column < end - first);
    }
  }

  /// Columns past the end read as 0. All the loads are issued before the first is used.
  RAPT_INLINE void load(const Strided& tensor, float (&values)[kValues]) const {
    with_type(tensor, [&]<Scalar kType> {
      constexpr int kPerAccess = min(kWidth, 16 / bytes_of(kType));
      ptx::Words loaded[kValues / kPerAccess] = {};
      for_each_access<kType>(tensor, [&](const auto* from, int i, bool exists) {
        if (exists)
          loaded[i / kPerAccess] = kWidth == 1 ? ptx::Words{*from} : ptx::ld_global_v4(from);
      });
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const u32(&words)[4] = loaded[i / kPerAccess].word;
        if constexpr (kType == Scalar::float32) {
          values[i] = float_from_bits(words[i % kPerAccess]);
        } else {
          values[i] = ptx::unpack<kType>(words[i % kPerAccess / 2], i % kPerAccess % 2);
        }
      }
    });
  }

  RAPT_INLINE void store(const Strided& tensor, const float (&values)[kValues]) const {
    with_type(tensor, [&]<Scalar kType> {
      for_each_access<kType>(tensor, [&](auto* to, int i, bool exists) {
        if constexpr (kWidth == 1) {
          if (exists) *to = from_float<kType>(values[i]);
        } else if constexpr (kType == Scalar::float32) {
          ptx::st_global_v4_if(exists, to, ptx::words_from(values + i));
        } else {
          const auto pair = [&](int j) {
            return ptx::pack<kType>(values[i + j], values[i + j + 1]);
          };
          ptx::st_global_v4_if(exists, to, {{pair(0), pair(2), pair(4), pair(6)}});
        }
      });
    });
  }

  /// Calls `visit.operator()<kType>(bytes, i, column)` for each vector, if there is a residual.
  /// `bytes` are the row's, and the vector's first value is the i-th.
  template <class Visit>
  RAPT_INLINE void for_each_residual(const MergeTensors& tensors, Visit visit) const {
    if (!tensors.residual.present) return;
    u8* const bytes = tensors.residual.at<u8>(row.offset(tensors.residual));
    with_type(tensors.out, [&]<Scalar kType> {
      if constexpr (kType != Scalar::float32) {
#pragma unroll
        for (int vector = 0; vector < kVectors; ++vector) {
          const int column = first + vector * kVectorPitch;
          if (column < end) visit.template operator()<kType>(bytes, vector * kWidth, column);
        }
      }
    });
  }

  /// As it was before rounding, if it has a residual.
  RAPT_INLINE void load_out(const MergeTensors& tensors, float (&values)[kValues]) const {
    ptx::Words loaded[kVectors] = {};
    for_each_residual(tensors, [&]<Scalar>(const u8* bytes, int i, int column) {
      loaded[i / kWidth] = kWidth == 1 ? ptx::Words{bytes[residual_place(column)]}
                                       : load_eight_residuals(bytes, column);
    });
    load(tensors.out, values);
    for_each_residual(tensors, [&]<Scalar kType>(const u8* /*bytes*/, int i, int /*column*/) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        values[i + j] =
            with_callers_residual<kType>(values[i + j], residual_of(loaded[i / kWidth], j));
      }
    });
  }

  RAPT_INLINE void store_out(const MergeTensors& tensors, const float (&values)[kValues]) const {
    store(tensors.out, values);
    for_each_residual(tensors, [&]<Scalar kType>(u8* bytes, int i, int column) {
      u8* const to = bytes + residual_place(column);
      if constexpr (kWidth == 1) {
        *to = static_cast<u8>(residual_word<kType>(values[i], 0, 0, 0));
      } else {
#pragma unroll
        for (int j = 0; j < kWidth; j += 2) {
          *reinterpret_cast<u16*>(to + residual_place(j)) =
              static_cast<u16>(residual_word<kType>(values[i + j], values[i + j + 1], 0, 0));
        }
      }
    });
  }
};

}  // namespace

extern "C" __global__ void __launch_bounds__(MergeResultsConfig::kThreads, kConfig.backward ? 3 : 4)
    rapt_merge(const __grid_constant__ MergeResultsParams params) {
  ptx::follow_previous_kernel();
  if (kConfig.has_table && params.copy_to >= 0) {
    const u32 i = threadIdx.x;
    if (i < MergeResultsParams::kPartials) params.table[params.copy_to + i] = params.partials[i];
    return;
  }
  const Merge& merge = params.merge;
  const MergeTensors* const partials = kConfig.has_table ? params.table : params.partials;
  const i64 index = global_thread() / kRowThreads;
  if (index >= merge.rows()) return;
  const MergeRow row(merge, partials, index);
  const int thread = threadIdx.x % kRowThreads;
  const int end = merge.shape.columns;
  const u32 row_lanes = ((1U << kRowThreads) - 1) << (ptx::lane() - thread);

  if constexpr (kConfig.backward) {
    row.backward(thread == 0, [&](const MergeTensors& partial, float weight) {
      float dot = 0;
#pragma unroll 1
      for (int first = thread * kWidth; first < end; first += kVectors * kVectorPitch) {
        const Columns columns{row, first, end};
        float dout[kValues], values[kValues];
        columns.load(merge.merged.dout, dout);
        columns.load_out(partial, values);
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
          dot += dout[i] * values[i];
          values[i] = weight * dout[i];
        }
        columns.store(partial.dout, values);
      }
#pragma unroll
      for (int bit = 1; bit < kRowThreads; bit *= 2) dot += __shfl_xor_sync(row_lanes, dot, bit);
      return dot;
    });
  } else {
#pragma unroll 1
    for (int first = thread * kWidth; first < end; first += kVectors * kVectorPitch) {
      const Columns columns{row, first, end};
      float sums[kValues] = {}, values[kValues];
#pragma unroll 1
      for (int partial = 0; partial < merge.partials; ++partial) {
        const float weight = row.weight(partial);
        columns.load_out(partials[partial], values);
#pragma unroll
        for (int i = 0; i < kValues; ++i) sums[i] += weight * values[i];
      }
      columns.store_out(merge.merged, sums);
    }
    __syncwarp(row_lanes);  // In place, the other threads may still be reading the old LSE.
    if (thread == 0) row.store_lse();
  }
}

}  // namespace rapt::cuda
