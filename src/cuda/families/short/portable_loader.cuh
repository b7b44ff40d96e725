// The loads of the kernels for short sequences on GPUs without TMA.
//
// All threads copy by cp.async, for the iteration after the one that they are in. At the end of a
// work tile that includes the next one's K and V. The kernels say when, and wait for the copies.
#pragma once

#include "cuda/families/short/work_table.cuh"
#include "cuda/kernels/mma_sync/bias_tile.cuh"
#include "cuda/kernels/tiles/scores.cuh"

namespace rapt::cuda::short_keys {

/// One iteration of a CTA.
struct Position {
  u32 number;     ///< Of its work tile.
  u32 iteration;  ///< Over all the CTA's work tiles.
  int left;       ///< Of the work tile's iterations, this one included.
  QueryTile tile;

  /// The last iteration of the work tile before `number`, as far as the loads need it.
  static RAPT_INLINE Position before(u32 number) { return {number - 1, ~0U, 1, {}}; }

  [[nodiscard]] RAPT_INLINE bool last() const { return left == 1; }
};

template <auto kConfig, class Params>
class PortableLoader : public WorkTable<kConfig, Params, Work, PortableLoader<kConfig, Params>> {
  using Table = WorkTable<kConfig, Params, Work, PortableLoader>;
  friend Table;

 public:
  /// The whole CTA calls it.
  explicit RAPT_INLINE PortableLoader(const Params& params) : Table(params) {
    ptx::follow_previous_kernel();
    Table::fill_table();
  }

  /// Calls `visit(position)` for each iteration of a work tile.
  template <class Visit>
  RAPT_INLINE void for_each_iteration(u32 number, const Work& work, Visit visit) {
    QueryTile tile = work.first_queries();
#pragma unroll 1
    for (int left = ptx::uniform(work.iterations); left > 0; --left, ++iteration_) {
      visit(Position{number, iteration_, left, tile});
      tile = tile.next(ptx::uniform(work.first.sequence.q_rows));
    }
  }

  /// Where an iteration's tile is in shared memory.
  template <Tensor kTensor>
  [[nodiscard]] RAPT_INLINE u32 tile(const Position& at) const {
    constexpr Pipeline kPipeline = pipeline_of(kTensor);
    const u32 stage = (is_by_key(kTensor) ? at.number : at.iteration) % kPipeline.stages;
    return Table::base_ + kPipeline.offset + stage * kPipeline.shape.tile.bytes();
  }
  template <Tensor kTensor>
  [[nodiscard]] RAPT_INLINE auto operand(const Position& at) const {
    return portable::Operand<pipeline_of(kTensor).shape>(tile<kTensor>(at));
  }
  /// The tiled bias, if any. `row` is the warp's first in the query tile.
  [[nodiscard]] RAPT_INLINE BiasTile bias(int group, int row) const {
    return {kBiasTile, Table::base_ + kMap.bias + group * kBiasTile.bytes(), row, 0};
  }

  /// The whole CTA starts loading what the iteration after `at` needs anew of these tensors.
  template <Tensor... kTensors>
  RAPT_INLINE void load_next(const Position& at) const {
    if ((is_by_key(kTensors) && ...) && !at.last()) return;
    const u32 number = at.number + (at.last() ? 1 : 0);
    const Work& work = Table::work_at(number);
    if (ptx::any(work.iterations == 0)) return;
    const WorkTile& first = work.first;
    const QueryTile tile = at.last() ? QueryTile{first.head, first.tile * kWarpgroupRows}
                                     : at.tile.next(first.sequence.q_rows);
    (load<kTensors>(first.sequence, {number, at.iteration + 1, 0, tile}, at.last()), ...);
  }

 private:
  static constexpr SharedMap kMap = Table::kMap;
  static constexpr int kThreads = kConfig.threads();
  static constexpr TileShape kBiasTile = kConfig.bias_tile();

  struct Pipeline {
    portable::OperandShape shape;
    u32 offset;
    int stages;
  };

  static constexpr bool is_by_key(Tensor tensor) { return tensor == kK || tensor == kV; }

  static constexpr Pipeline pipeline_of(Tensor tensor) {
    if (tensor == kK) return {{kConfig.k_tile(), kConfig.head_dim}, kMap.k, kConfig.k_stages};
    if (tensor == kV) return {{kConfig.v_tile(), kConfig.value_dim}, kMap.v, kConfig.v_stages};
    if (tensor == kQ) return {{kConfig.q_tile(), kConfig.head_dim}, kMap.q, kConfig.q_stages};
    return {{kConfig.dout_tile(), kConfig.value_dim}, kMap.dout, kConfig.q_stages};
  }

  RAPT_INLINE void complete(Work& work, WorkTile first, bool exists) const {
    Table::assign(work, Table::params_, first, exists);
  }

  template <Tensor kTensor>
  RAPT_INLINE void load(const Sequence& sequence, const Position& to, bool has_new_keys) const {
    const Params& params = Table::params_;
    if constexpr (kTensor == kBias) {
#pragma unroll
      for (int group = 0; group < kConfig.warpgroups; ++group) {
        portable::load_bias_tile<kBiasTile, kThreads>(
            bias(group, 0).address, params.bias.layout, sequence.batch, to.tile.head,
            {to.tile.row, sequence.q_rows}, {group * kConfig.own_keys(), sequence.k_rows});
      }
    } else if constexpr (is_by_key(kTensor)) {
      if (!has_new_keys) return;
      const u32 head = to.tile.head;
      const auto rows =
          portable::Rows::keys(sequence, params.group == 1 ? head : head / params.group, 0);
      operand<kTensor>(to).template load<kThreads>(kTensor == kK ? params.k : params.v, rows, 0,
                                                   false);
    } else {
      const Source* source = &params.q;
      if constexpr (kTensor == kDout) source = &params.dout;
      operand<kTensor>(to).template load<kThreads>(
          *source, portable::Rows::queries(sequence, to.tile.head, to.tile.row), 0, false);
    }
  }

  u32 iteration_ = 0;
};

}  // namespace rapt::cuda::short_keys
