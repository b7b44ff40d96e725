#include "cuda/attention/staging.hpp"

#include <bit>

#include "cuda/plan/scores.hpp"

namespace rapt::cuda {
namespace {

Shape padded(Shape shape, Scalar type) {
  shape.columns = stored_columns(shape.columns, type);
  return shape;
}

Strided staged_view(const CopyParams& copy) {
  return contiguous(copy.staged, padded(copy.shape, copy.tensor.type), copy.tensor.type);
}

std::optional<CopyParams> stage(Call& call, const Strided& tensor, const Shape& shape) {
  const Shape whole = padded(shape, tensor.type);
  if (shape.elements() == 0) return {};
  if (has_usable_layout(tensor, shape) && whole.columns == shape.columns) return {};
  return CopyParams{tensor, shape, call.take<std::byte>(whole.elements() * bytes_of(tensor.type))};
}

void copy(Call& call, const CopyParams& params) {
  const int element_bytes = bytes_of(params.tensor.type);
  const i64 pieces = padded(params.shape, params.tensor.type).elements() * element_bytes / 16;
  call.launch(CopyConfig{element_bytes}, params, ceil_div(pieces, CopyConfig::kThreads));
}

}  // namespace

bool has_aligned_rows(const Strided& tensor) {
  const i64 strides = tensor.outer | tensor.inner | tensor.head | tensor.row;
  return tensor.column == 1 &&
         (std::bit_cast<i64>(tensor.data) | strides * bytes_of(tensor.type)) % 16 == 0;
}

bool has_usable_layout(const Strided& tensor, const Shape& shape) {
  constexpr i64 kLargestMappedStride = i64{1} << 37;
  return has_aligned_rows(tensor) &&
         (shape.rows == 1 || (tensor.row > 0 && tensor.row < kLargestMappedStride));
}

Strided staged_input(Call& call, const Strided& tensor, const Shape& shape) {
  const auto staged = stage(call, tensor, shape);
  if (!staged) return tensor;
  copy(call, *staged);
  return staged_view(*staged);
}

Strided StagedOutputs::add(const Strided& tensor, const Shape& shape) {
  auto staged = stage(call_, tensor, shape);
  if (!staged) return tensor;
  staged->inbound = false;
  copies_.at(count_++) = staged;
  return staged_view(*staged);
}

void StagedOutputs::copy_back() {
  for (const auto& params : copies_) {
    if (params) copy(call_, *params);
  }
}

void map_source(const Call& call, Source& source, int columns, const TileShape& tile) {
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
