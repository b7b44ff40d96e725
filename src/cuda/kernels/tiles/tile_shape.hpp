// A matrix in shared memory, laid out as TMA writes it and as wgmma and ldmatrix read it.
#pragma once

#include "rules/basics.hpp"

namespace rapt::cuda {

/// The driver's CUtensorMap, which device code cannot include.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

/// The columns form panels of `span` bytes, the swizzle width, stored one after another. Within a
/// panel, the 16-byte chunks of each row are swizzled to avoid bank conflicts.
struct TileShape {
  static constexpr int kAlignment = 1024;

  int rows = 0;
  int columns = 0;
  int element_bytes = 2;
  int span = 128;  ///< 64 or 128.

  /// In the widest panels that do not add padding.
  static constexpr TileShape of(int rows, int columns, int element_bytes = 2) {
    return {rows, columns, element_bytes,
            round_up(columns * element_bytes, 64) % 128 == 0 ? 128 : 64};
  }

  [[nodiscard]] constexpr int panel_columns() const { return span / element_bytes; }
  [[nodiscard]] constexpr int panels() const { return ceil_div(columns, panel_columns()); }
  [[nodiscard]] constexpr int panel_bytes() const { return rows * span; }
  [[nodiscard]] constexpr int bytes() const { return panels() * panel_bytes(); }

  /// Before the swizzle, as matrix descriptors want it.
  [[nodiscard]] constexpr u32 plain_offset(u32 row, u32 column) const {
    return column / panel_columns() * panel_bytes() + row * span +
           column % panel_columns() * element_bytes;
  }

  [[nodiscard]] constexpr u32 offset(u32 row, u32 column) const {
    return plain_offset(row, column) ^ (row * span / 128 % (span / 16) * 16);
  }

  /// From the `offset` `first`, moves by multiples of 8 rows and columns. `across` must have no bit
  /// in common with the starting column: the swizzle then costs one XOR and one addition.
  [[nodiscard]] constexpr u32 moved(u32 first, u32 down, u32 across) const {
    return (first ^ across % panel_columns() * element_bytes) +
           plain_offset(down, across / panel_columns() * panel_columns());
  }
};

/// One warp's buffer for coalescing its stores: see store.cuh.
inline constexpr TileShape kStoreStaging = TileShape::of(16, 64);

/// Lays out a CTA's shared memory.
class SharedCarver {
 public:
  constexpr u32 tiles(int count, TileShape shape) {
    end_ = round_up(end_, TileShape::kAlignment);
    return bytes(count * shape.bytes());
  }

  constexpr u32 bytes(int count) {
    const u32 start = end_;
    end_ = round_up(start + count, 16);
    return start;
  }

 private:
  u32 end_ = 0;
};

}  // namespace rapt::cuda
