// Builds a `SparseMask` on the CPU, as rules/mask_builder.hpp describes. A task is a row of
// entries.
#include "cpu/block_mask.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <vector>

#include "core/backend.hpp"
#include "core/check.hpp"
#include "cpu/parallel.hpp"

namespace rapt::cpu {
namespace {

constexpr int kSide = SparseMask::kSide;
constexpr int kGroupEntries = SparseMask::kGroupEntries;

using Tile = std::array<u32, SparseMask::kTileWords>;

struct Faults {
  std::atomic<bool> in_lists;
  std::atomic<bool> in_function;
  std::atomic<bool> full;
};

void for_each_bit(u32 bits, auto visit) {
  for (; bits != 0; bits &= bits - 1) visit(std::countr_zero(bits));
}

/// One thread's work and memory.
class RowBuilder {
 public:
  RowBuilder(const MaskProblem& problem, Faults& faults)
      : problem_(problem), faults_(faults), listed_(builder_.groups()) {
    groups_.reserve(builder_.groups());
  }

  void build(i64 row) {
    matrix_ = row / mask_.grid.entry_rows();
    entry_row_ = static_cast<int>(row % mask_.grid.entry_rows());
    queries_ = builder_.positions(kQuerySide, entry_row_);
    find_listed_entries();
    groups_.clear();
    for (int index = 0; index < builder_.groups(); ++index) {
      if ((listed_[index].partial | listed_[index].full) == 0) continue;
      const SparseMask::Group group = build_group(index);
      if (group.visible != 0) groups_.push_back(group);
    }
    const u32 place = builder_.lists.present()
                          ? builder_.place_after(row * builder_.row_groups, builder_.row_groups)
                          : allocate(groups_.size());
    if (place == 0) groups_.clear();
    std::ranges::copy(groups_, mask_.at<SparseMask::Group>(place));
    mask_.row(matrix_, entry_row_) = {place, static_cast<int>(groups_.size()), columns()};
  }

 private:
  void fault(std::atomic<bool>& kind) const {
    kind = true;
    std::atomic_ref(mask_.header().is_reusable) = 0;
    std::atomic_ref(mask_.at<int>(mask_.faults_at())[matrix_]) = 1;
  }

  [[nodiscard]] u32 allocate(std::size_t units) const {
    const u64 used = std::atomic_ref(mask_.header().heap_units).fetch_add(units);
    const u32 place = builder_.place_after(used, units);
    if (place == 0) fault(faults_.full);
    return place;
  }

  /// Calls `visit(list, queries, keys)` for each listed block that this row of entries meets.
  void for_each_block(auto visit) const {
    const int heads = builder_.shape().heads;
    const int side = builder_.lists.block_queries;
    const Range blocks = queries_.tiles(side);
    for (int block = blocks.begin; block < blocks.end; ++block) {
      const Range queries = queries_.intersect({block * side, (block + 1) * side});
      for (const auto list : {&Listed::partial, &Listed::full}) {
        if (!builder_.for_each_block(list == &Listed::full, static_cast<int>(matrix_ / heads),
                                     static_cast<int>(matrix_ % heads), block, 0, 1,
                                     [&](Range keys) { visit(list, queries, keys); })) {
          fault(faults_.in_lists);
        }
      }
    }
  }

  void find_listed_entries() {
    for (int index = 0; index < builder_.groups(); ++index)
      listed_[index] = {builder_.lists.present() ? 0 : builder_.entries_of(index)};
    for_each_block([&](u32 Listed::*list, Range /*queries*/, Range keys) {
      set_range(keys.tiles(kSide), builder_.groups(),
                [&](int word, u32 bits) { listed_[word].*list |= bits; });
    });
  }

  /// For blocks that do not fill entries: the lists of each score of a group.
  void find_listed_scores(int group) {
    for (auto& row : listed_scores_) row.fill({});
    const int first = group * MaskBuilder::kGroupKeys;
    for_each_block([&](u32 Listed::*list, Range queries, Range keys) {
      set_range({keys.begin - first, keys.end - first}, kGroupWords, [&](int word, u32 bits) {
        for (int query = queries.begin; query < queries.end; ++query)
          listed_scores_[query % kSide][word].*list |= bits;
      });
    });
  }

  /// The verdict of interval arithmetic on this row and the keys of a summary.
  [[nodiscard]] MaskOutcome verdict(const Interval* of_keys) const {
    if (!problem_.has_function()) return kShown;
    const std::array<const Interval*, 2> summaries{
        builder_.summary(matrix_, kQuerySide, entry_row_), of_keys};
    std::array<Interval, ScoreNode::kNone> bounds;
    for (int index = 0; index <= problem_.result(); ++index) {
      const ScoreNode node = problem_.function.nodes[index];
      if (varies_by_both(node)) {
        bounds[index] = with_operation<ScoreOp::cast>(
            node.op, [&]<ScoreOp kOp> { return bounds_of<kOp>(node, bounds.data()); });
      } else if (const int slot = problem_.slots.of_node[index]; slot != ScoreNode::kNone) {
        bounds[index] = summaries[side_of(node)][slot];
      }
    }
    return outcome_of(bounds[problem_.result()]);
  }

  [[nodiscard]] Settled settle(int group) const {
    const Listed listed = listed_[group];
    const Settled coarse(listed, fills_, verdict(builder_.group_summary(matrix_, group)));
    if (coarse.open == 0) return coarse;
    std::array<u32, kDoubtful + 1> entries{};
    for_each_bit(coarse.open, [&](int i) {
      entries[verdict(builder_.summary(matrix_, kKeySide, group * kGroupEntries + i))] |= 1U << i;
    });
    return {listed, fills_, entries[kShown], entries[kHidden] | ~coarse.open};
  }

  /// Fills the tile of an entry, and returns its `EntryFlags`.
  [[nodiscard]] u32 evaluate(int entry_column, Tile& tile) const {
    const Range keys = builder_.positions(kKeySide, entry_column);
    EntryOutcomes outcomes;
    if (problem_.has_function()) {
      outcomes =
          dispatch([&]<Isa isa> { return evaluate_entry<isa>(problem_, matrix_, queries_, keys); });
    } else {
      outcomes.shown.fill(~u64{0});
    }
    tile.fill(0);
    u32 flags = 0;
    for (int row = 0; row < queries_.size(); ++row) {
      for (int column = 0; column < kSide; column += kBlockSide) {
        const Listed listed =
            fills_ ? Listed{~0U}
                   : listed_scores_[row][(keys.begin % MaskBuilder::kGroupKeys + column) / 32];
        const Line line(listed, column % 32, keys.size() - column,
                        static_cast<u32>(outcomes.shown[row] >> column),
                        static_cast<u32>(outcomes.bad[row] >> column));
        const int block = row / kBlockSide * SparseMask::kTileBlocks + column / kBlockSide;
        tile[block * kBlockWords + word_of(row)] |= line.bits << bit_of(row, 0);
        flags |= line.flags;
        if (line.is_bad) fault(faults_.in_function);
      }
    }
    return flags;
  }

  [[nodiscard]] SparseMask::Group build_group(int index) {
    const Settled settled = settle(index);
    SparseMask::Group group{index, settled.visible};
    if (settled.open != 0 && !fills_) find_listed_scores(index);
    for_each_bit(settled.open, [&](int i) {
      const u32 flags = evaluate(index * kGroupEntries + i, tiles_[count_bits(group.partial)]);
      if ((flags & kAnyVisible) != 0) group.visible |= 1U << i;
      if (flags == (kAnyVisible | kAnyMasked)) group.partial |= 1U << i;
    });
    if (group.partial == 0) return group;
    const std::size_t count = count_bits(group.partial);
    group.tiles = allocate(count * SparseMask::kTileUnits);
    if (group.tiles == 0) return {index, group.visible & ~group.partial};
    std::memcpy(mask_.at<Tile>(group.tiles), tiles_.data(), count * sizeof(Tile));
    return group;
  }

  [[nodiscard]] Range columns() const {
    if (groups_.empty()) return {};
    return {groups_.front().index * kGroupEntries + std::countr_zero(groups_.front().visible),
            (groups_.back().index + 1) * kGroupEntries - std::countl_zero(groups_.back().visible)};
  }

  static constexpr int kGroupWords = MaskBuilder::kGroupKeys / 32;

  const MaskProblem& problem_;
  const MaskBuilder& builder_ = problem_.builder;
  const SparseMask& mask_ = builder_.mask;
  bool fills_ = builder_.lists.fill_entries();
  Faults& faults_;
  i64 matrix_ = 0;
  int entry_row_ = 0;
  Range queries_;
  std::vector<Listed> listed_;  ///< By group.
  std::vector<SparseMask::Group> groups_;
  std::array<std::array<Listed, kGroupWords>, kSide> listed_scores_;
  std::array<Tile, kGroupEntries> tiles_{};
};

void summarise(const MaskProblem& problem, int threads) {
  const MaskBuilder& builder = problem.builder;
  const auto summarise_one = dispatch([]<Isa isa> { return &summarise_entry<isa>; });
  const int rows = builder.mask.grid.entry_rows();
  const int parts = rows + builder.groups();
  parallel_for(builder.shape().matrices() * parts, threads, [&](i64 index, int /*thread*/) {
    const i64 matrix = index / parts;
    const auto part = static_cast<int>(index % parts);
    if (part < rows) return summarise_one(problem, matrix, kQuerySide, part);
    const int group = part - rows;
    for_each_bit(builder.entries_of(group), [&](int i) {
      summarise_one(problem, matrix, kKeySide, group * kGroupEntries + i);
    });
    for (int slot = 0; slot < problem.slots.count[kKeySide]; ++slot)
      builder.summarise_group(matrix, group, slot);
  });
}

/// Sets the `rows_of_column` of a matrix. Each sweep over the rows visits a column once.
void span_columns(const MaskBuilder& builder, i64 matrix, std::span<u32> seen) {
  const SparseMask& mask = builder.mask;
  const int rows = mask.grid.entry_rows();
  for (const bool downwards : {true, false}) {
    std::ranges::fill(seen, 0);
    for (int step = 0; step < rows; ++step) {
      const int entry_row = downwards ? step : rows - 1 - step;
      const SparseMask::Row row = mask.row(matrix, entry_row);
      for (const auto& group : std::span(mask.at<SparseMask::Group>(row.groups), row.count)) {
        for_each_bit(group.visible & ~seen[group.index], [&](int i) {
          Range& span = mask.rows_of_column(matrix, group.index * kGroupEntries + i);
          span = {min(span.begin, entry_row), max(span.end, entry_row + 1)};
        });
        seen[group.index] |= group.visible;
      }
    }
  }
}

void write_fingerprint(const MaskProblem& problem, const Context& context) {
  constexpr int kWords = SparseMask::kFingerprintWords;
  const i64 chunks = problem.fingerprint.chunks();
  const int threads = thread_count(context, static_cast<double>(chunks) * Fingerprint::kChunkBytes);
  parallel_for(kWords, threads, [&](i64 word, int /*thread*/) {
    problem.builder.mask.fingerprint()[word] =
        problem.fingerprint.sum(chunks * word / kWords, chunks * (word + 1) / kWords, 1);
  });
}

void report(const Faults& faults, const MaskBuilder& builder) {
  if (faults.in_lists) {
    fail(Error::Kind::lengths, "a block list is out of range: a count of kv_num_blocks must be ",
         "from 0 to the width of kv_indices, and an index in use from 0 to ",
         ceil_div(builder.shape().columns, builder.lists.block_keys) - 1);
  }
  if (faults.in_function) {
    fail(Error::Kind::lengths,
         "mask_mod indexes a tensor out of range, or divides an integer by 0");
  }
  if (faults.full && !builder.may_overflow) {
    const auto bytes = [&](u64 heap) {
      return (builder.mask.heap_at() + heap) * SparseMask::kUnitBytes;
    };
    fail(Error::Kind::lengths, "buffer holds ", bytes(builder.heap_units),
         " bytes, but the block mask needs ", bytes(builder.mask.header().heap_units));
  }
}

}  // namespace

void build_block_mask(MaskProblem problem, const Context& context) {
  MaskBuilder& builder = problem.builder;
  if (builder.has_fingerprint) write_fingerprint(problem, context);
  if (builder.has_previous()) {
    int matches = 0;
    while (matches < SparseMask::kFingerprintWords && builder.previous_matches(matches)) ++matches;
    if (matches == SparseMask::kFingerprintWords) return builder.copy_previous(0, 1);
  }

  const Shape& shape = builder.shape();
  const int threads = thread_count(context, static_cast<double>(shape.elements()) / kSide);
  std::vector<Interval> summaries(problem.summary_count());
  builder.summaries = summaries.data();
  for (i64 step = 0; step < builder.start_steps(); ++step) builder.start(step);
  if (problem.has_function()) summarise(problem, threads);

  Faults faults;
  std::vector<RowBuilder> workers;
  workers.reserve(threads);
  for (int thread = 0; thread < threads; ++thread) workers.emplace_back(problem, faults);
  parallel_for(builder.rows(), threads, [&](i64 row, int thread) { workers[thread].build(row); });

  std::vector<u32> seen(builder.groups());
  for (i64 matrix = 0; matrix < shape.matrices(); ++matrix) span_columns(builder, matrix, seen);
  report(faults, builder);
}

}  // namespace rapt::cpu
