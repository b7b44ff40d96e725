// Aligned copies of the tensors that the kernels cannot use in place, and tensor maps.
#pragma once

#include <array>
#include <optional>

#include "core/problem.hpp"
#include "cuda/kernels/passes/config.hpp"
#include "cuda/kernels/tiles/tile_shape.hpp"
#include "cuda/launch/call.hpp"

namespace rapt::cuda {

/// Whether every row is contiguous and starts on 16 bytes.
bool has_aligned_rows(const Strided& tensor);

/// Whether the tensor's address and strides let the kernels use it in place.
bool has_usable_layout(const Strided& tensor, const Shape& shape);

/// The tensor itself if the kernels can use it in place, else an aligned, padded copy of it.
Strided staged_input(Call& call, const Strided& tensor, const Shape& shape);

/// The same for results, which are copied the other way.
class StagedOutputs {
 public:
  explicit StagedOutputs(Call& call) : call_(call) {}

  Strided add(const Strided& tensor, const Shape& shape);
  void copy_back();

 private:
  Call& call_;
  std::array<std::optional<CopyParams>, 3> copies_;
  int count_ = 0;
};

/// Encodes the tensor map of a source whose layout is usable.
void map_source(const Call& call, Source& source, int columns, const TileShape& tile);

}  // namespace rapt::cuda
