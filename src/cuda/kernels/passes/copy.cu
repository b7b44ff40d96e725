// Copies a tensor of any layout to or from the one that the main kernels need. A thread does 16
// bytes of the staged copy, whose padding is zero.

#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/passes/elements.cuh"

namespace rapt::cuda {
namespace {

constexpr auto kConfig = RAPT_CONFIG(CopyConfig);
constexpr int kCount = 16 / kConfig.element_bytes;

template <class Element>
RAPT_INLINE void copy(const CopyParams& params) {
  struct alignas(16) Piece {
    Element elements[kCount];
  };
  const Shape& shape = params.shape;
  const u64 pieces = round_up(shape.columns, max(kCount, 8)) / kCount;
  const u64 row = global_thread() / pieces;
  if (row >= shape.matrices() * shape.rows) return;
  const auto column = static_cast<int>(global_thread() - row * pieces) * kCount;
  const Strided& tensor = params.tensor;
  Element* const first =
      tensor.at<Element>(row_offset(tensor, shape, row) + column * tensor.column);
  Piece& staged = static_cast<Piece*>(params.staged)[global_thread()];

  Piece piece = params.inbound ? Piece{} : Piece(staged);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (column + i >= shape.columns) continue;
    if (params.inbound) {
      piece.elements[i] = first[i * tensor.column];
    } else {
      first[i * tensor.column] = piece.elements[i];
    }
  }
  if (params.inbound) staged = piece;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(CopyConfig::kThreads)
    rapt_copy(const __grid_constant__ CopyParams params) {
  ptx::follow_previous_kernel();
  if constexpr (kConfig.element_bytes == 1) {
    copy<u8>(params);
  } else if constexpr (kConfig.element_bytes == 2) {
    copy<u16>(params);
  } else {
    copy<u32>(params);
  }
}

}  // namespace rapt::cuda
