// What both back ends need to build a `SparseMask`, one row of entries at a time.
//
// Block lists say which entries to look at. A mask function is then evaluated at every score of an
// entry only if interval arithmetic cannot settle it. For that, the nodes that vary with just the
// query or just the key are evaluated exactly, and summarised by their bounds over 64 positions.
// The same test on the bounds over a whole group of entries comes first.
//
// None of that is done if an earlier build has the same fingerprint. That build is then copied.
#pragma once

#include "rules/interval.hpp"
#include "rules/sparse_mask.hpp"

namespace rapt {

/// The int32 result of a mask function. The last stands for an index out of range or a division by
/// 0, and as a verdict on many scores, says that each has to be evaluated.
enum MaskOutcome : u8 { kShown, kHidden, kDoubtful };

constexpr MaskOutcome outcome_of(Interval result) {
  if (!result.is_point()) return kDoubtful;
  return result.low == double{kShown}    ? kShown
         : result.low == double{kHidden} ? kHidden
                                         : kDoubtful;
}

constexpr bool varies_by_both(ScoreNode node) {
  return node.axes == (kVariesByQuery | kVariesByKey);
}

enum MaskSide : u8 { kQuerySide, kKeySide };

/// A node that varies with neither counts as the query's.
constexpr MaskSide side_of(ScoreNode node) {
  return node.axes == kVariesByKey ? kKeySide : kQuerySide;
}

/// Which nodes are summarised: those of one side that the result or a node of both sides reads.
struct SummarySlots {
  u8 of_node[ScoreNode::kNone] = {};  ///< Its place in a summary of its side, or `kNone`.
  int count[2] = {};

  constexpr SummarySlots() = default;
  /// The function's nodes are those up to `result`.
  constexpr SummarySlots(const ScoreNode* nodes, int result) {
    for (u8& slot : of_node) slot = ScoreNode::kNone;
    const auto summarise = [&](int index) {
      if (!varies_by_both(nodes[index]) && of_node[index] == ScoreNode::kNone)
        of_node[index] = static_cast<u8>(count[side_of(nodes[index])]++);
    };
    for (int index = 0; index <= result; ++index) {
      const ScoreNode node = nodes[index];
      if (!varies_by_both(node) || node.op == ScoreOp::load) continue;
      summarise(node.a);
      summarise(node.b);
      summarise(node.c);
    }
    if (result >= 0) summarise(result);
  }
};

/// The bits from `begin` up to `end`, as far as a word has them.
constexpr u32 bits_between(int begin, int end) {
  const auto below = [](int bit) { return bit >= 32 ? ~0U : bit <= 0 ? 0 : (1U << bit) - 1; };
  return below(end) & ~below(begin);
}

/// Calls `set(word, bits)` for a bitmap of `words` words, to set those of `range` that it has.
constexpr void set_range(Range range, int words, auto set) {
  const Range touched = range.intersect({0, words * 32}).tiles(32);
  for (int word = touched.begin; word < touched.end; ++word)
    set(word, bits_between(range.begin - word * 32, range.end - word * 32));
}

/// Sixteen keys of one query, the first in the lowest bit, as they lie in row 0 of a bit block.
constexpr u32 in_block_order(u32 keys) {
  u32 halves = (keys & 0x5555) | (keys & 0xaaaa) << 15;
  halves = (halves | halves >> 1) & 0x33333333;
  halves = (halves | halves >> 2) & 0x0f0f0f0f;
  halves = (halves | halves >> 4) & 0x00ff00ff;
  return (halves | halves >> 8) & 0xffff;
}

/// Up to 32 entries or scores, by the list that they are in.
struct Listed {
  u32 partial = 0;
  u32 full = 0;
};

/// Sixteen scores of one query.
struct Line {
  u32 bits = 0;  ///< As in row 0 of a bit block.
  u32 flags = 0;
  bool is_bad = false;

  /// The keys start at bit `shift` of `listed`, and `count` of them lie inside the mask. `shown`
  /// and `bad` have the function's outcomes, which do not count in a full block.
  constexpr Line(Listed listed, int shift, int count, u32 shown, u32 bad) {
    const u32 inside = bits_between(0, min(count, int{kBlockSide}));
    const u32 full = listed.full >> shift & inside;
    const u32 asked = listed.partial >> shift & inside & ~full;
    const u32 visible = full | (asked & shown);
    bits = in_block_order(visible);
    flags = (visible != 0 ? kAnyVisible : 0) | (visible != inside ? kAnyMasked : 0);
    is_bad = (asked & bad) != 0;
  }
};

/// Which entries of a group are known to be wholly visible, and which have to be evaluated.
struct Settled {
  u32 visible = 0;
  u32 open = 0;

  /// `shown` and `hidden` are the function's verdicts. `fills` says whether a listed block covers
  /// every entry that it touches.
  constexpr Settled(Listed listed, bool fills, u32 shown, u32 hidden)
      : visible(fills ? listed.full | (listed.partial & shown) : 0),
        open((listed.full | (listed.partial & ~hidden)) & ~visible) {}

  constexpr Settled(Listed listed, bool fills, MaskOutcome of_all)
      : Settled(listed, fills, of_all == kShown ? ~0U : 0, of_all == kHidden ? ~0U : 0) {}
};

/// The most stretches of `side` positions that one of `length` touches, where both kinds lie end to
/// end from position 0 on.
constexpr int most_touched(int length, int side) {
  if (length % side == 0) return length / side;
  return side % length == 0 ? 1 : (length - 1) / side + 2;
}

/// The partial list and the full list of a mask.
struct BlockLists {
  struct List {
    Strided counts;
    Strided indices;
    int width = 0;
  };

  List lists[2];
  int block_queries = SparseMask::kSide;
  int block_keys = SparseMask::kSide;

  [[nodiscard]] constexpr bool present() const {
    return lists[0].counts.present || lists[1].counts.present;
  }
  [[nodiscard]] constexpr bool fill_entries() const {
    return block_queries % SparseMask::kSide == 0 && block_keys % SparseMask::kSide == 0;
  }
};

/// One build, as each row of entries sees it.
struct MaskBuilder {
  static constexpr int kSide = SparseMask::kSide;
  static constexpr int kGroupKeys = kSide * SparseMask::kGroupEntries;
  static constexpr int kConstantWords = 2 * SparseMask::kTileWords;

  SparseMask mask;
  BlockLists lists;
  /// With lists, each row has this many places for groups, at the start of the heap.
  int row_groups = 0;
  u64 heap_units = 0;  ///< What the buffer has room for.
  bool may_overflow = false;
  bool has_fingerprint = false;
  SparseMask previous;  ///< Only its data is set, if there is one.
  /// For each matrix: the summaries of its rows of entries, of its columns, and of its groups.
  Interval* summaries = nullptr;
  int summary_size[2] = {};

  [[nodiscard]] constexpr const Shape& shape() const { return mask.grid.shape; }
  [[nodiscard]] constexpr i64 rows() const { return shape().matrices() * mask.grid.entry_rows(); }
  [[nodiscard]] constexpr int groups() const { return ceil_div(shape().columns, kGroupKeys); }

  /// The positions of a row or a column of entries.
  [[nodiscard]] constexpr Range positions(MaskSide side, int entry) const {
    return {entry * kSide,
            min((entry + 1) * kSide, side == kKeySide ? shape().columns : shape().rows)};
  }
  /// The entries of a group that lie inside the mask.
  [[nodiscard]] constexpr u32 entries_of(int group) const {
    return bits_between(0, mask.grid.entry_columns() - group * SparseMask::kGroupEntries);
  }

  [[nodiscard]] constexpr i64 summary_pitch() const {
    return i64{mask.grid.entry_rows()} * summary_size[kQuerySide] +
           i64{mask.grid.entry_columns() + groups()} * summary_size[kKeySide];
  }
  [[nodiscard]] Interval* summary(i64 matrix, MaskSide side, int entry) const {
    const i64 before =
        side == kKeySide ? i64{mask.grid.entry_rows()} * summary_size[kQuerySide] : 0;
    return summaries + matrix * summary_pitch() + before + i64{entry} * summary_size[side];
  }
  [[nodiscard]] Interval* group_summary(i64 matrix, int group) const {
    return summary(matrix, kKeySide, mask.grid.entry_columns() + group);
  }
  /// Makes one item of a group's summary from those of its entries.
  void summarise_group(i64 matrix, int group, int slot) const {
    Interval all = Interval::nothing();
    for (int i = 0; i < count_bits(entries_of(group)); ++i)
      all = all.join(summary(matrix, kKeySide, group * SparseMask::kGroupEntries + i)[slot]);
    group_summary(matrix, group)[slot] = all;
  }

  /// Calls `visit(keys)` for the blocks in places `first`, `first + step`, ... of one row of list
  /// `which`. Returns false if its count or one of those indices is out of range.
  [[nodiscard]] bool for_each_block(int which, int sequence, int head, int query_block, int first,
                                    int step, auto visit) const {
    const BlockLists::List& list = lists.lists[which];
    if (!list.counts.present) return true;
    const i64 count = list.counts.integer(list.counts.offset({0, sequence}, head, query_block));
    if (count < 0 || count > list.width) return false;
    const i64 row = list.indices.offset({0, sequence}, head, query_block);
    const int key_blocks = ceil_div(shape().columns, lists.block_keys);
    bool good = true;
    for (int place = first; place < count; place += step) {
      const i64 index = list.indices.integer(row + place * list.indices.column);
      if (index < 0 || index >= key_blocks) {
        good = false;
      } else {
        const int key = static_cast<int>(index) * lists.block_keys;
        visit(Range{key, min(key + lists.block_keys, shape().columns)});
      }
    }
    return good;
  }

  [[nodiscard]] constexpr bool has_previous() const { return previous.grid.data != nullptr; }

  /// The previous build can be copied if this holds for every word of the fingerprint.
  [[nodiscard]] bool previous_matches(int word) const {
    const SparseMask::Header header = previous.header();
    return header.is_reusable != 0 && header.heap_units <= heap_units &&
           previous.fingerprint()[word] == mask.fingerprint()[word];
  }

  /// The share of thread `first` of `step` in that copy.
  void copy_previous(i64 first, i64 step) const {
    using Unit = SparseMask::Group;
    const u64 heap = previous.header().heap_units;
    if (first == 0) mask.header() = {heap, 1, 1};
    const auto copy = [&](i64 begin, i64 end) {
      const Unit* __restrict const from = previous.at<Unit>(0);
      Unit* __restrict const to = mask.at<Unit>(0);
      for (i64 i = begin + first; i < end; i += step) to[i] = from[i];
    };
    copy(SparseMask::kMaskedTile, SparseMask::kFingerprint);
    copy(mask.faults_at(), mask.heap_at() + static_cast<i64>(heap));
  }

  [[nodiscard]] constexpr i64 start_steps() const {
    return max<i64>(shape().matrices() * max(mask.grid.entry_columns(), 1), kConstantWords);
  }

  /// One of the steps, in any order, that write what has to be there before any row is built.
  void start(i64 step) const {
    if (step == 0) mask.header() = {static_cast<u64>(rows() * row_groups), has_fingerprint, 0};
    if (step < kConstantWords)
      mask.at<u32>(SparseMask::kMaskedTile)[step] = step < SparseMask::kTileWords ? 0 : ~0U;
    if (step < shape().matrices()) mask.at<int>(mask.faults_at())[step] = 0;
    if (step < shape().matrices() * mask.grid.entry_columns())
      mask.at<Range>(mask.columns_at())[step] = {mask.grid.entry_rows(), 0};
  }

  /// The place of `units` that follow `used` others in the heap, or 0 if there is no room.
  [[nodiscard]] constexpr u32 place_after(u64 used, u32 units) const {
    return used + units <= heap_units ? static_cast<u32>(mask.heap_at() + used) : 0;
  }
};

}  // namespace rapt
