// Copies a tensor of any layout to or from the one that the main kernels need. A thread does 16
// bytes of the staged copy, whose padding is zero.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/passes/elements.cuh"
#include "rules/floats.hpp"

namespace rapt::cuda {

extern "C" __global__ void __launch_bounds__(CopyConfig::kThreads)
    rapt_copy(const __grid_constant__ CopyParams params) {
  constexpr int kBytes = RAPT_CONFIG(CopyConfig).element_bytes;
  constexpr int kCount = 16 / kBytes;
  using Element = FloatBits<kBytes == 1   ? Scalar::float8_e4m3
                            : kBytes == 2 ? Scalar::float16
                                          : Scalar::float32>;
  struct alignas(16) Vector {
    Element elements[kCount];
  };
  ptx::follow_previous_kernel();
  const Shape& shape = params.shape;
  const u64 vectors = round_up(shape.columns, max(kCount, 8)) / kCount;
  const u64 row = global_thread() / vectors;
  if (row >= shape.matrices() * shape.rows) return;
  const auto column = static_cast<int>(global_thread() - row * vectors) * kCount;
  const Strided& tensor = params.tensor;
  Element* const first =
      tensor.at<Element>(row_offset(tensor, shape, row) + column * tensor.column);
  Vector& staged = static_cast<Vector*>(params.staged)[global_thread()];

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

}  // namespace rapt::cuda
