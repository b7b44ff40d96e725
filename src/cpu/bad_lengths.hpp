// The errors for bad lengths, offsets, pages and lists. The rules decide that a sequence is bad;
// these find out why, and name the argument and its value.
#pragma once

#include "core/check.hpp"
#include "rules/chosen_keys.hpp"
#include "rules/pages.hpp"
#include "rules/sequence.hpp"

namespace rapt::cpu {

/// The arguments behind a `SideLayout`.
struct SideNames {
  const char* offsets;
  const char* used;
};

/// The rows that sequence `index` owns. Throws if its offsets or length are bad.
inline OwnedRows checked_rows(const SideLayout& side, const SideNames& names, int index,
                              BatchIndex batch, int floor, bool last) {
  const OwnedRows owned = side.claim(batch, floor, last);
  if (!owned.bad) return owned;

  // Drops the constraints one by one, to find the one that is broken.
  SideLayout relaxed = side;
  relaxed.limit = kMaxRows;
  if (const OwnedRows unlimited = relaxed.claim(batch, floor, last); !unlimited.bad) {
    fail(Error::Kind::lengths, side.used.present ? names.used : names.offsets, " gives sequence ",
         index, " a length of ", unlimited.used.size(), ", but the mask or bias covers only ",
         side.limit, " (or, in attention_weights, the result does)");
  }
  relaxed.used.present = false;
  if (const OwnedRows whole = relaxed.claim(batch, floor, last); !whole.bad) {
    fail(Error::Kind::lengths, names.used, " gives sequence ", index, " a length of ",
         side.used.integer(side.used.offset(batch)), ", but it must lie between 0 and ",
         whole.used.size());
  }
  const i64 at = side.offsets.offset(batch);
  fail(Error::Kind::lengths, names.offsets, " gives sequence ", index, " the rows from ",
       side.offsets.integer(at), " to ", side.offsets.integer(at + side.offsets.inner),
       ", but offsets must ", side.starts_at_zero ? "start at 0, " : "",
       "rise, and stay within the tensor's ", side.rows, " rows");
}

/// Throws unless every page that these rows of sequence `index` touch is in the pool.
inline void check_pages(const PageTable& pages, int index, BatchIndex batch, Range rows) {
  if (pages.covers(batch, rows)) return;
  int entry = rows.tiles(pages.page_size).begin;
  while (pages.holds(pages.entry(batch, entry))) ++entry;
  fail(Error::Kind::lengths, "page_table has ", pages.entry(batch, entry), " in entry ", entry,
       " of sequence ", index, ", which is in use, but the pool has ", pages.pool, " pages");
}

/// Throws if an entry of a list of this sequence's queries is past its end.
inline void check_lists(const Strided& indices, KeyChoice choice, const Sequence& sequence,
                        int kv_heads) {
  for (int row = 0; row < sequence.q_rows; ++row) {
    for (int kv_head = 0; kv_head < (choice.shared ? 1 : kv_heads); ++kv_head) {
      const KeyList list(indices, choice, sequence, kv_head, row);
      for (int index = 0; index < choice.entries; ++index) {
        if (chosen_key(list.entry(index), 0, choice.block, sequence.k_rows) != kBadKey) continue;
        fail(Error::Kind::lengths, "key_indices has ", list.entry(index), " in entry ", index,
             " of query ", row, " of sequence ", sequence.index, ", but that sequence has ",
             sequence.k_rows, " keys, and index_block is ", choice.block);
      }
    }
  }
}

}  // namespace rapt::cpu
