// Where the rows of a sequence lie in a paged cache.
#pragma once

#include "rules/strided.hpp"

namespace rapt {

/// Row r of a sequence is slot r % page_size of the page in entry r / page_size of its table.
/// A paged tensor has the stride of its pages in `inner`, and that of their slots in `row`.
struct PageTable {
  Strided table;  ///< By batch and column. Absent if the cache is not paged.
  int pool = 0;   ///< Pages in the cache.
  int page_size = 1;

  /// As the caller wrote it, so not to be followed unless `holds` says so.
  [[nodiscard]] i64 entry(BatchIndex batch, int index) const {
    return table.integer(table.offset(batch, 0, 0, index));
  }

  [[nodiscard]] constexpr bool holds(i64 page) const { return 0 <= page && page < pool; }

  /// Whether every page that these rows touch is in the pool. `stride` threads can divide the work,
  /// each giving its own `first`.
  [[nodiscard]] bool covers(BatchIndex batch, Range rows, int first = 0, int stride = 1) const {
    if (!table.present) return true;
    const Range entries = rows.tiles(page_size);
    bool all = true;
    for (int index = entries.begin + first; index < entries.end; index += stride) {
      all &= holds(entry(batch, index));
    }
    return all;
  }

  /// The offset in `cache`, paged or not, of a row that the table covers.
  [[nodiscard]] i64 offset(const Strided& cache, BatchIndex batch, int head, int row) const {
    if (!table.present) return cache.offset(batch, head, row);
    auto index = static_cast<u32>(row);
    const int slot = divmod(index, page_size);
    return cache.offset({0, static_cast<int>(entry(batch, static_cast<int>(index)))}, head, slot);
  }
};

}  // namespace rapt
