// Attention forward for a few queries over many keys, on any GPU from compute capability 8.0 on.
//
// The time is that of reading the KV cache, so the kernel reads it once and keeps loads in flight.
// As in Flash-Decoding, CTAs split the keys and a second kernel combines their results. As in
// FlashAttention-3, the query heads of one KV head share a tile's rows (GQA packing). Unlike in
// either, each CTA finds its own balanced splits from the lengths: see scheduler.cuh.
//
// All the warps both load (cp.async) and compute (mma.sync), with Q in registers. They divide the
// rows, then the columns of a head too wide for one warp's registers, and then the keys. The warps
// with the same keys form a slice, as in a sliced-K GEMM. Each slice has its own pipeline and
// online softmax, and the mainloop synchronises only within a slice. The epilogue combines the
// slices through shared memory. See `Config::SharedMap`, and `kernel_for` for the tile sizes.
//
// A CTA has four warps. If the values are the first columns of the keys (latent attention), both
// GEMMs read one tile, and there may be eight, so that 32 rows share that copy of the cache.
//
// float32 has GEMMs of its own, in float32_gemms.cuh, and only one warp along the rows.

#include "cuda/families/decode/epilogue.cuh"
#include "cuda/families/decode/float32_gemms.cuh"
#include "cuda/families/decode/gemms.cuh"
#include "cuda/families/decode/pipeline.cuh"
#include "cuda/families/decode/row_scores.cuh"

namespace rapt::cuda::decode {

template <Config kConfig, bool = kConfig.float32()>
struct GemmsFor {
  using Type = Gemms<kConfig>;
};
template <Config kConfig>
struct GemmsFor<kConfig, true> {
  using Type = Float32Gemms<kConfig>;
};

template <Config kConfig>
class Attend {
 public:
  /// A head tile is the query heads of one KV head that a CTA packs into its rows. `head_tile`
  /// counts them through all the KV heads.
  RAPT_INLINE Attend(const Params& params, u32 head_tile) : params_(params) {
    const int first = divmod(head_tile, params.schedule.head_tiles) * params.schedule.heads;
    kv_head_ = head_tile;
    first_head_ = kv_head_ * params.group + first;
    heads_ = min(params.schedule.heads, params.group - first);
  }

  RAPT_INLINE void run(const Split& split) const {
    u32 slice = ptx::warp();
    const int column_warp = divmod(slice, kConfig.column_warps);
    const int first_row = divmod(slice, kConfig.row_warps) * kWarpRows;
    if (kConfig.shares_rows != 0 && kConfig.slices() == 1) slice = 0;  // Saves registers.
    const int rows = split.queries.size() * heads_;
    const Sequence& sequence = split.sequence;

    KvPipeline<kConfig> pipeline(params_, split, {first_head_, first_head_ + heads_}, kv_head_,
                                 slice);
    // Without lengths to read, everything above overlaps the previous kernel.
    if (!kConfig.varlen) ptx::follow_previous_kernel();
    Mma mma(column_warp);
    Row own[2];
    float descale = 1;
    pipeline.prologue([&] {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row + lane_row() + 8 * half;
        u32 query = min(row, rows - 1);
        const int head = first_head_ + unpack_row(split, query);
        own[half] = {head, split.queries.begin + static_cast<int>(query)};
        mma.load_query(params_.q, half,
                       params_.q.offset(sequence.batch, head, sequence.q_start + own[half].query),
                       row < rows);
      }
#pragma unroll
      for (int which = 0; kConfig.fp8 && which < 2; ++which) {
        descale *= descale_at(params_.descale[which], sequence.batch, kv_head_);
      }
    });
    mma.convert_queries(descale);

    const RowScores<kConfig.scores, kKeys> rules(params_.scores, sequence, split.queries, own);
    OnlineSoftmax<Mma::kElement> softmax;
    MaxScores<kConfig.scores> max_scores;
    typename Mma::Output out = {};
    pipeline.for_each([&](int first_key, const auto& keys, const auto& values) {
      if (kConfig.row_warps > 1 && first_row >= rows) return;
      float scores[kKeys / 2] = {};
      mma.gemm_qk(scores, keys);
      rules.apply(scores, first_key);
      max_scores.add(scores);
      const auto drop = [&](auto& probabilities) { rules.drop(probabilities, first_key); };
      mma.softmax_and_pv(out, scores, softmax, params_.scores.scale_log2, drop, values);
    });

    const bool bad = __syncthreads_or(pipeline.met_bad_page() || skips_bad_page(split)) != 0;
    if (bad) *params_.status = 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowTotals totals = softmax.totals(half, params_.scores.scale_log2);
      const int row = first_row + lane_row() + 8 * half;
      if constexpr (kConfig.scores.max_scores) {
        max_scores.write_row(params_.max_scores, params_.scores, sequence, own[half].head,
                             own[half].query, half, row < rows && column_warp == 0, bad,
                             max_scores.unit_of(params_.scores));
      }
      if (row >= rows) continue;
      if constexpr (!kFloat32) {
        Mma::store_row(slice_row(slice, row) + column_warp * Mma::kColumns, out, half,
                       totals.factor());
      }
      if (column_warp == 0 && lane_column() == 0) {
        stats_of(slice, row) = bad ? PartialStats::bad() : PartialStats{totals.max, totals.sum};
      }
    }
    if constexpr (kFloat32) mma.store(out, rows, [&](int row) { return slice_row(slice, row); });
    __syncthreads();
    combine_slices(split);
    __syncthreads();
  }

  /// Writes zeros to rows that no sequence uses, or NaN if they are `bad`.
  RAPT_INLINE void clear(const WorkTileRows& rows, bool bad) const {
    const u32 word = bad ? ~0U : 0;  // All bits set is a NaN in every type.
    const Strided& out = params_.out;
    const Strided& lse = params_.lse;
#pragma unroll 1
    for (int row = rows.first; row < rows.first + rows.count; ++row) {
      for_each_row(heads_, [&](int own, const Quads& quads) {
        const int head = first_head_ + own;
        if (lse.present && quads.first == 0) {
          const LseTerms terms{bad ? kNan : -kInfinity};
          terms.store(lse.at<float>(lse.offset(rows.batch, head, row)), lse.column);
        }
        if constexpr (kConfig.scores.max_scores) {
          const Strided& maxima = params_.max_scores;
          ptx::red_max_if(bad, maxima.at<float>(maxima.offset(rows.batch, head, row)), kNan);
        }
        const i64 first = out.offset(rows.batch, head, row);
        quads.for_each([&](int column) {
          if constexpr (kFloat32) {
            *reinterpret_cast<uint4*>(out.at<float>(first + column)) = {word, word, word, word};
          } else {
            *reinterpret_cast<uint2*>(out.at<u16>(first + column)) = {word, word};
          }
        });
      });
    }
  }

 private:
  static constexpr bool kFloat32 = kConfig.float32();
  using Mma = typename GemmsFor<kConfig>::Type;
  static constexpr int kKeys = kConfig.slice_keys;

  /// Turns a packed row into its query and returns its head, both counted from the tile's first.
  [[nodiscard]] RAPT_INLINE int unpack_row(const Split& split, u32& row) const {
    if (split.queries.size() > 1) return divmod(row, heads_);
    const int head = row;
    row = 0;
    return head;
  }

  static RAPT_INLINE float* slice_row(int slice, int row) {
    return &ptx::shared_object<float>(ptx::dynamic_shared() +
                                      (slice * kConfig.rows() + row) * kConfig.result_pitch());
  }
  static RAPT_INLINE PartialStats& stats_of(int slice, int row) {
    return *reinterpret_cast<PartialStats*>(slice_row(slice, row) + kConfig.result_columns());
  }

  /// Checks the pages that the mainloop never loads, since no query sees their keys.
  [[nodiscard]] RAPT_INLINE bool skips_bad_page(const Split& split) const {
    if (!kConfig.paged || !split.first) return false;
    const Sequence& sequence = split.sequence;
    const Range seen = sequence.keys_of_any({0, sequence.q_rows});
    bool good = true;
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const Range keys = side == 0 ? Range{0, seen.begin} : Range{seen.end, sequence.k_rows};
      good &= params_.pages.covers(sequence.batch, keys.intersect({0, sequence.k_rows}),
                                   threadIdx.x, kConfig.threads());
    }
    return !good;
  }

  /// The columns at which a thread's quads of a row start.
  struct Quads {
    int first;
    int stride;

    template <class Visit>
    RAPT_INLINE void for_each(Visit visit) const {
#pragma unroll 2
      for (int column = first; column < kConfig.value_dim; column += stride) visit(column);
    }
  };

  /// Calls `visit(row, quads)`, with the CTA's threads divided evenly among the rows.
  template <class Visit>
  static RAPT_INLINE void for_each_row(int rows, Visit visit) {
    static_assert(kConfig.rows() <= kConfig.threads());
    const int shift = __clz(rows - 1) - __clz(kConfig.threads() - 1);
    const int row = threadIdx.x >> shift;
    const int first = threadIdx.x - (row << shift);
    if (row < rows) visit(row, Quads{first * kQuad, kQuad << shift});
  }

  RAPT_INLINE void combine_slices(const Split& split) const {
    const WorkTileRows work_tile = split.rows();
    for_each_row(work_tile.count * heads_, [&](int row, const Quads& quads) {
      PartialStats stats[kConfig.slices()];
#pragma unroll
      for (int slice = 0; slice < kConfig.slices(); ++slice) stats[slice] = stats_of(slice, row);
      const RowCombiner<kFloat32, kConfig.slices()> all(stats, params_.scores.scale_log2);
      const auto quad_at = [&](int column) {
        return all.combine_quad(
            [&](int slice) { return *reinterpret_cast<float4*>(slice_row(slice, row) + column); });
      };
      u32 query = row;
      const int head = first_head_ + unpack_row(split, query);
      if (split.partial < 0) {
        const OutputRow<kFloat32> out(params_, all.stats, work_tile.batch, head,
                                      work_tile.first + query, quads.first == 0);
        quads.for_each([&](int column) { out.write(column, quad_at(column)); });
      } else {
        const i64 index = params_.partial_row(split.partial, query, head);
        float* const values = params_.partials.out + index * kConfig.value_dim;
        if (quads.first == 0) params_.partials.stats[index] = all.stats;
        quads.for_each(
            [&](int column) { *reinterpret_cast<float4*>(values + column) = quad_at(column); });
      }
    });
  }

  const Params& params_;
  int kv_head_;
  int first_head_;
  int heads_;
};

constexpr auto kDecode = RAPT_CONFIG(Config);

extern "C" __global__ void __launch_bounds__(kDecode.threads(), 1)
    rapt_decode(const __grid_constant__ Params params) {
  u32 partition = blockIdx.x;
  const int head_tile = divmod(partition, gridDim.x / params.schedule.partitions);
  const Attend<kDecode> attend(params, head_tile);
  if (kDecode.varlen) ptx::follow_previous_kernel();
  const bool writes_tasks = head_tile == 0 && params.schedule.max_splits > 1;
  StreamKScheduler<kDecode>(params, partition, writes_tasks).run(attend);
}

}  // namespace rapt::cuda::decode
