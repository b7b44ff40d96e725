// The errors for bad lengths, offsets and pages. The rules decide that a sequence is bad; these
// find out why, and name the argument and its value.
#pragma once

#include "rules/pages.hpp"
#include "rules/sequence.hpp"

namespace rapt::cpu {

/// The arguments behind a `SideLayout`.
struct SideNames {
  const char* offsets;
  const char* used;
};

/// The rows that sequence `index` owns. Throws if its offsets or length are bad.
OwnedRows checked_rows(const SideLayout& side, const SideNames& names, int index, BatchIndex batch,
                       int floor, bool last);

/// Throws unless every page that these rows of sequence `index` touch is in the pool.
void check_pages(const PageTable& pages, int index, BatchIndex batch, Range rows);

}  // namespace rapt::cpu
