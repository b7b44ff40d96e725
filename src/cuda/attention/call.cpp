#include "cuda/attention/call.hpp"

#include <bit>
#include <cstdint>

#include "cuda/plan/attention.hpp"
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

Call::Call(int device, const Context& context)
    : device_(device),
      queue_(std::in_place, device, context.stream),
      status_(context.status),
      workspace_(static_cast<std::byte*>(context.workspace.data)) {
  workspace_ += -std::bit_cast<std::uintptr_t>(workspace_) % kAlignment;
}

std::optional<CopyParams> Call::stage(const Strided& tensor, const Shape& shape) {
  const Shape whole = padded(shape, tensor.type);
  if (shape.elements() == 0) return {};
  if (has_usable_layout(tensor, shape) && whole.columns == shape.columns) return {};
  return CopyParams{tensor, shape, take<std::byte>(whole.elements() * bytes_of(tensor.type))};
}

Strided Call::input(const Strided& tensor, const Shape& shape) {
  const auto staged = stage(tensor, shape);
  if (!staged) return tensor;
  copy(*staged);
  return staged_view(*staged);
}

Strided Call::output(const Strided& tensor, const Shape& shape) {
  auto staged = stage(tensor, shape);
  if (!staged) return tensor;
  staged->inbound = false;
  outputs_.at(output_count_++) = staged;
  return staged_view(*staged);
}

void Call::finish() {
  for (const auto& output : outputs_) {
    if (output) copy(*output);
  }
}

void Call::copy(const CopyParams& params) const {
  const int element_bytes = bytes_of(params.tensor.type);
  const i64 pieces = padded(params.shape, params.tensor.type).elements() * element_bytes / 16;
  launch(kCopyConfigs.at(element_bytes / 2), params, ceil_div(pieces, CopyConfig::kThreads));
}

void Call::clear(void* data, std::size_t bytes) const {
  if (queue_) queue_->clear(data, bytes);
}

void Call::map(Source& source, int columns, const TileShape& tile) const {
  const Strided& tensor = source.layout;
  // An empty tensor may have no address, and is never loaded.
  if (rehearsal() || tensor.data == nullptr || !has_aligned_rows(tensor)) return;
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
