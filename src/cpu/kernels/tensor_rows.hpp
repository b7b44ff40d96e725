// Where a tile's rows lie in one of the caller's tensors, paged or not.
#pragma once

#include <cstdint>

#include "cpu/kernels/elements.hpp"
#include "cpu/tiles.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Up to a tile of rows, from any heads.
struct Rows {
  const Strided& tensor;
  BatchIndex batch;
  QueryTile tile;
  int first_row = 0;  ///< Added to the rows of the tile.
  int columns = 0;
  int first_column = 0;
  const PageTable* pages = nullptr;
  const int* chosen = nullptr;  ///< If set, the tile's rows are slots of this list of keys.

  [[nodiscard]] int count() const { return tile.lanes(); }

  /// Calls `body(offset, count)` for each run of rows that lie `tensor.row` apart, in order.
  template <class Body>
  [[gnu::always_inline]] void for_each_run(Body body) const {
    const int size = tile.rows.size();
    const int first = first_row + tile.rows.begin;
    if (chosen != nullptr) {
      const PageTable table = pages == nullptr ? PageTable{} : *pages;
      for (int slot = tile.rows.begin; slot < tile.rows.end; ++slot) {
        body(table.offset(tensor, batch, tile.heads.begin, first_row + chosen[slot]), 1);
      }
      return;
    }
    if (pages == nullptr) {
      for (int head = tile.heads.begin; head < tile.heads.end; ++head) {
        body(tensor.offset(batch, head, first, first_column), size);
      }
      return;
    }
    const PageTable table = *pages;
    const i64 corner = tensor.offset({}, tile.heads.begin, 0, first_column);
    if (table.page_size == 1) {
      for (int row = first; row < first + size; ++row) {
        body(corner + table.entry(batch, row) * tensor.inner, 1);
      }
      return;
    }
    int entry = first / table.page_size;
    int slot = first % table.page_size;
    for (int left = size; left > 0; slot = 0) {
      const int count = min(left, table.page_size - slot);
      body(corner + table.entry(batch, entry++) * tensor.inner + slot * tensor.row, count);
      left -= count;
    }
  }
};

/// The address of each of some `Rows`.
class RowStarts {
 public:
  [[gnu::noinline, gnu::flatten]] explicit RowStarts(const Rows& rows) {
    const int bytes = bytes_of(rows.tensor.type);
    const i64 pitch = rows.tensor.row * bytes;
    std::uintptr_t* next = starts_;
    rows.for_each_run([&](i64 offset, int count) {
      auto start = std::bit_cast<std::uintptr_t>(rows.tensor.at<char>(offset * bytes));
      for (int row = 0; row < count; ++row, start += pitch) *next++ = start;
    });
  }
  RowStarts(Matrix matrix, int count) {
    for (int row = 0; row < count; ++row) starts_[row] = std::bit_cast<std::uintptr_t>(matrix[row]);
  }

  /// The first `count` of `other`, `bytes` further on.
  RowStarts(const RowStarts& other, int count, i64 bytes) {
    for (int row = 0; row < count; ++row) starts_[row] = other.starts_[row] + bytes;
  }

  template <class T>
  [[nodiscard]] T* at(int row) const {
    return std::bit_cast<T*>(starts_[row]);
  }

 private:
  std::uintptr_t starts_[kTile];
};

}  // namespace rapt::cpu::RAPT_ISA
