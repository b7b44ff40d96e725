// Copies a tensor of any layout to or from the one that the main kernels need. A thread does 16
// bytes of the staged copy, whose padding is zero.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/passes/elements.cuh"
#include "rules/floats.hpp"

namespace rapt::cuda {
namespace {

constexpr auto kConfig = RAPT_CONFIG(CopyConfig);
constexpr int kCount = 16 / kConfig.element_bytes;
using Element = FloatBits<kCount == 16  ? Scalar::float8_e4m3
                          : kCount == 8 ? Scalar::float16
                                        : Scalar::float32>;

struct alignas(16) Vector {
  Element elements[kCount];
};

RAPT_INLINE u64 vectors_in_row(const Shape& shape) {
  return round_up(shape.columns, max(kCount, 8)) / kCount;
}

/// `index` counts the vectors of the staged copy.
RAPT_INLINE void copy_vector(const CopyParams& params, u64 index) {
  const Shape& shape = params.shape;
  const u64 row = index / vectors_in_row(shape);
  if (row >= shape.matrices() * shape.rows) return;
  const auto column = static_cast<int>(index - row * vectors_in_row(shape)) * kCount;
  const Strided& tensor = params.tensor;
  Element* const first =
      tensor.at<Element>(row_offset(tensor, shape, row) + column * tensor.column);
  Vector& staged = static_cast<Vector*>(params.staged)[index];

  Vector vector = params.inbound ? Vector{} : Vector(staged);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (column + i >= shape.columns) continue;
    if (params.inbound) {
      vector.elements[i] = first[i * tensor.column];
    } else {
      first[i * tensor.column] = vector.elements[i];
    }
  }
  if (params.inbound) staged = vector;
}

/// Bad lengths and pages are skipped here, and reported by the later kernels. Sequences that share
/// a page write the same bytes.
RAPT_INLINE void copy_used_rows(const CopyParams& params) {
  const Shape& shape = params.shape;
  const u32 parts = gridDim.x / params.batch.sequences;
  u32 sequence = blockIdx.x;
  const u64 part = divmod(sequence, parts);
  const BatchIndex batch = params.batch.batch_of(sequence);
  const u32 vectors = vectors_in_row(shape);
  const u32 in_token = vectors * shape.heads;
  const u64 count = u64{in_token} * params.batch.k.claim(batch, 0, true).used.size();
#pragma unroll 1
  for (u64 i = part * blockDim.x + threadIdx.x; i < count; i += u64{parts} * blockDim.x) {
    auto entry = static_cast<u32>(i / in_token);
    auto head = static_cast<u32>(i - u64{entry} * in_token);
    const int vector = divmod(head, vectors);
    const int slot = divmod(entry, shape.rows);
    const i64 page = params.pages.entry(batch, entry);
    if (!params.pages.holds(page)) continue;
    copy_vector(params, ((page * shape.heads + head) * shape.rows + slot) * vectors + vector);
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(CopyConfig::kThreads)
    rapt_copy(const __grid_constant__ CopyParams params) {
  ptx::follow_previous_kernel();
  if constexpr (kConfig.paged != 0) {
    copy_used_rows(params);
  } else {
    copy_vector(params, global_thread());
  }
}

}  // namespace rapt::cuda
