// Aligned copies of the tensors that the kernels cannot use in place, and tensor maps.
#pragma once

#include <bit>

#include "core/problem.hpp"
#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/tiles/tile_shape.hpp"
#include "cuda/launch/call.hpp"
#include "cuda/plan/scores.hpp"

namespace rapt::cuda {

/// Whether every row is contiguous and starts on 16 bytes.
inline bool has_aligned_rows(const Strided& tensor) {
  const i64 strides = tensor.outer | tensor.inner | tensor.head | tensor.row;
  return tensor.column == 1 &&
         (std::bit_cast<i64>(tensor.data) | strides * bytes_of(tensor.type)) % 16 == 0;
}

/// Whether the tensor's address and strides let the kernels use it in place.
inline bool has_usable_layout(const Strided& tensor, const Shape& shape) {
  constexpr i64 kLargestMappedStride = i64{1} << 37;
  return has_aligned_rows(tensor) &&
         (shape.rows == 1 || (tensor.row > 0 && tensor.row < kLargestMappedStride));
}

/// A tensor as the kernels use it: itself if they can, else an aligned, padded copy.
class Staged {
 public:
  Staged(Call& call, const Strided& tensor, const Shape& shape)
      : view(tensor), call_(call), params_{tensor, shape} {
    Shape padded = shape;
    padded.columns = stored_columns(shape.columns, tensor.type);
    if (shape.elements() == 0) return;
    if (has_usable_layout(tensor, shape) && padded.columns == shape.columns) return;
    bytes_ = padded.elements() * bytes_of(tensor.type);
    params_.staged = call.take<std::byte>(bytes_);
    view = contiguous(params_.staged, padded, tensor.type);
  }

  /// Fills the copy from the caller's tensor, or the reverse. Without a copy it launches nothing.
  void copy(bool inbound) {
    params_.inbound = inbound;
    call_.launch(CopyConfig{bytes_of(view.type)}, params_,
                 ceil_div(bytes_ / 16, CopyConfig::kThreads));
  }

  /// Fills in only the rows of a paged pool that some sequence uses.
  void copy_used_rows(const Problem& problem, const Operands& operands) {
    constexpr i64 kEnoughBlocks = 4096;
    constexpr i64 kFewestParts = 16;  // Of a sequence, which may be far longer than the rest.
    if (bytes_ == 0 || problem.sequences() == 0) return;
    params_.batch = operands.batch;
    params_.pages = operands.pages;
    const i64 token_vectors = bytes_ / 16 / params_.shape.inner / params_.shape.rows;
    const i64 parts = min(ceil_div(token_vectors * problem.k.rows, CopyConfig::kThreads),
                          max(kEnoughBlocks / problem.sequences(), kFewestParts));
    call_.launch(CopyConfig{bytes_of(view.type), 1}, params_, parts * problem.sequences());
  }

  Strided view;

 private:
  Call& call_;
  CopyParams params_;
  i64 bytes_ = 0;
};

inline Strided staged_input(Call& call, const Strided& tensor, const Shape& shape) {
  Staged staged(call, tensor, shape);
  staged.copy(/*inbound=*/true);
  return staged.view;
}

/// Encodes the tensor map of a source whose layout is usable.
inline void map_source(const Call& call, Source& source, int columns, const TileShape& tile) {
  const Strided& tensor = source.layout;
  // An empty tensor may have no address, and is never loaded.
  if (call.is_dry_run() || tensor.data == nullptr || !has_aligned_rows(tensor)) return;
  // A single row has no stride, and any will do.
  if (tensor.row <= 0) source.layout.row = 16;
  constexpr u64 kRows = Source::kRows;
  source.map = encode_tensor_map(
      {.data = tensor.data,
       .element_bytes = tile.element_bytes,
       .extents = {static_cast<u64>(columns), kRows, kRows, kRows},
       .byte_strides = {static_cast<u64>(source.layout.row) * tile.element_bytes,
                        u64{1} << Source::kFineShift, u64{1} << Source::kCoarseShift},
       .box = {static_cast<u32>(tile.panel_columns()), static_cast<u32>(tile.rows), 1, 1},
       .swizzle_bytes = tile.span});
}

}  // namespace rapt::cuda
