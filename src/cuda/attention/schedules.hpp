// Completes planned schedules with their memory, and launches the kernel that fills it.
#pragma once

#include "cuda/attention/staging.hpp"
#include "cuda/attention/plan.hpp"

namespace rapt::cuda {

class Schedules {
 public:
  /// The sequences within `short_limits` are left to another kernel.
  Schedules(Call& call, const Problem& problem, const Operands& operands,
            LengthLimits short_limits = {})
      : call_(call),
        problem_(problem),
        batch_(operands.batch),
        pages_(operands.pages),
        short_limits_(short_limits) {}

  /// The one sequence that stands for all in a batch that is not ragged.
  [[nodiscard]] Sequence common_sequence() const {
    if (problem_.ragged() || problem_.sequences() == 0) return {};
    return batch_.sequence(0, {0, problem_.q.rows}, {0, problem_.k.rows});
  }

  /// With its counter cleared, if it has one. In backward, bad rows of `dq` become NaN.
  Schedule of_queries(const TiledWork& work, const Strided& dq = {}) {
    IndexParams index{.gradients = {{dq, problem_.heads, problem_.head_dim}}};
    Schedule schedule = place(work, index.queries);
    if (work.claims) schedule.claimed = index.claimed = call_.take<int>(1);
    if (work.is_indexed()) launch(index, 1);
    return schedule;
  }

  /// The same for a `tail` that is to be sorted, which gets its order.
  Schedule of_queries(const TiledWork& work, const Strided& mask_cells, Tail& tail) {
    Schedule schedule = work.schedule;
    schedule.shape = common_sequence();
    schedule.claimed = call_.take<int>(1);
    tail.order = call_.take<int>(tail.items);
    const int slabs = work.tile_rows / hopper::kSlabRows;
    call_.launch(kSortTailConfig,
                 SortTailParams{schedule, tail, mask_cells, slabs, problem_.group()}, 1);
    return schedule;
  }

  struct BothSides {
    Schedule queries;
    Schedule keys;
    const Sequence* sequences = nullptr;  ///< Of a ragged batch, if asked for.
  };

  /// Without counters. Bad rows of the gradients become NaN.
  BothSides of_both(const TiledWork& queries, const TiledWork& keys, bool list_sequences,
                    const Strided& dq, const Strided& dk, const Strided& dv) {
    IndexParams index{.gradients = {{dq, problem_.heads, problem_.head_dim},
                                    {dk, problem_.kv_heads, problem_.head_dim},
                                    {dv, problem_.kv_heads, problem_.value_dim}}};
    BothSides sides{place(queries, index.queries), place(keys, index.keys)};
    if (!problem_.ragged()) return sides;
    if (list_sequences)
      sides.sequences = index.sequences = call_.take<Sequence>(problem_.sequences());
    launch(index, 2);
    return sides;
  }

 private:
  Schedule place(const TiledWork& work, TileTable& table) {
    Schedule schedule = work.schedule;
    schedule.shape = common_sequence();
    if (work.table_entries > 0) {
      table = {call_.take<TileEntry>(work.table_entries), call_.take<int>(1), work.tile_rows,
               work.fewest_rows};
      schedule.table = table.entries;
      schedule.table_size = table.size;
    }
    return schedule;
  }

  /// The used keys of each sequence, and -1 for one with a bad page.
  [[nodiscard]] Strided checked_lengths() const {
    int* const lengths = call_.take<int>(problem_.sequences());
    call_.launch(kCheckPagesConfig, CheckPagesParams{batch_, pages_, lengths},
                 problem_.sequences());
    return contiguous(lengths, {problem_.outer, problem_.inner}, Scalar::int32);
  }

  void launch(IndexParams& index, int sides) const {
    index.batch = batch_;
    index.status = call_.status();
    if (problem_.paging) index.batch.k.used = checked_lengths();
    index.short_limits = short_limits_;
    call_.launch(kIndexConfig, index, sides);
  }

  Call& call_;
  const Problem& problem_;
  const BatchLayout& batch_;
  const PageTable& pages_;
  LengthLimits short_limits_;
};

}  // namespace rapt::cuda
