// The launches before and after a family's own: index_sequences, which fills in a planned tile
// schedule, and sum_parts.
#pragma once

#include "cuda/families/family.hpp"
#include "cuda/kernels/passes/cache_config.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda {

class Schedules {
 public:
  /// The sequences within `short_limits` are left to another kernel.
  explicit Schedules(const ForwardCall& forward, LengthLimits short_limits = {})
      : call_(forward.call),
        problem_(forward.problem),
        batch_(forward.operands.batch),
        pages_(forward.operands.pages),
        short_limits_(short_limits) {}

  /// The one sequence that stands for all in a batch of equal lengths.
  [[nodiscard]] Sequence common_sequence() const {
    if (problem_.varlen() || problem_.sequences() == 0) return {};
    return batch_.sequence(0, {0, problem_.q.rows}, {0, problem_.k.rows});
  }

  /// With its counter cleared, if it has one. In backward, bad rows of `dq` become NaN.
  Schedule of_queries(const TiledWork& work, const Strided& dq = {},
                      const VarlenSplits& splits = {}) {
    IndexParams index{.gradients = {{dq, problem_.heads, problem_.head_dim}}, .splits = splits};
    Schedule schedule = place(work, index.queries);
    if (work.dynamic) schedule.tile_counter = index.tile_counter = call_.take<int>(1);
    if (work.is_indexed()) launch(index, 1);
    return schedule;
  }

  struct BothSides {
    Schedule queries;
    Schedule keys;
    const Sequence* sequences = nullptr;  ///< Of a varlen batch, if the caller `lists` them.
  };

  /// Without counters. Bad rows of the gradients become NaN.
  BothSides of_both(const TiledWork& queries, const TiledWork& keys, bool lists,
                    const GradientOperands& gradients) {
    IndexParams index{.gradients = {{gradients.dq, problem_.heads, problem_.head_dim},
                                    {gradients.dk, problem_.kv_heads, problem_.head_dim},
                                    {gradients.dv, problem_.kv_heads, problem_.value_dim}}};
    BothSides sides{place(queries, index.queries), place(keys, index.keys)};
    if (!problem_.varlen()) return sides;
    if (lists) sides.sequences = index.sequences = call_.take<Sequence>(problem_.sequences());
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
    call_.launch(CheckPagesConfig{}, CheckPagesParams{batch_, pages_, lengths},
                 problem_.sequences());
    return contiguous(lengths, {problem_.outer, problem_.inner}, Scalar::int32);
  }

  void launch(IndexParams& index, int sides) const {
    index.batch = batch_;
    index.status = call_.status();
    if (problem_.paging) index.batch.k.used = checked_lengths();
    index.short_limits = short_limits_;
    call_.launch(IndexConfig{index.splits.list.tiles != nullptr ? 1 : 0}, index, sides);
  }

  Call& call_;
  const Problem& problem_;
  const BatchLayout& batch_;
  const PageTable& pages_;
  LengthLimits short_limits_;
};

/// Adds up a gradient's partial sums, with a warp for each element if they far outnumber those.
/// That changes the order of the sum, so a caller whose count follows the batch asks for
/// `by_warps`.
inline void sum_parts(Call& call, const SumPartsParams& params, bool by_warps = false) {
  constexpr int kEnoughThreads = 1 << 16;
  const i64 elements = params.shape.elements();
  const int lanes = by_warps || (params.count >= 32 && elements < kEnoughThreads) ? 32 : 1;
  call.launch(SumPartsConfig{lanes}, params, ceil_div(elements * lanes, SumPartsConfig::kThreads));
}

}  // namespace rapt::cuda
