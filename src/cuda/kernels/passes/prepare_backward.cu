// Backward's preprocessing, as in FlashAttention-2: writes the LSE and delta (`LseDeltaTile`) of
// each tile of queries. It also clears the main kernel's counters, and zeroes the tiles of dQ that
// no key adds to. Each warpgroup takes one tile at a time.
//
// New here is the overlap: this kernel is bound by memory and the main one by compute. So if there
// is enough work, most CTAs exit after the first tiles, and programmatic dependent launch starts
// the main kernel on their SMs. A few stay to do the `LateTiles`, far enough ahead of the main
// kernel that it seldom has to wait for one marked `kNotYet`.

#include "cuda/kernels/gradient_params.hpp"
#include "cuda/kernels/ptx/barrier.cuh"
#include "cuda/kernels/tiles/residual.cuh"
#include "cuda/kernels/tiles/row_stats.cuh"
#include "cuda/kernels/tiles/tile_iterator.cuh"

namespace rapt::cuda {
namespace {

constexpr auto kConfig = RAPT_CONFIG(PrepareConfig);
constexpr Scalar kType = kConfig.type;
constexpr int kThreads = PrepareConfig::kWarpgroupThreads;
constexpr int kQueries = LseDeltaTile::kQueries;
static_assert(kQueries <= kThreads);

RAPT_INLINE int warpgroup() { return threadIdx.x / kThreads; }

/// Within the warpgroup. Its first two warps have the most to do, and an SM's four schedulers take
/// warps in turn. So every other warpgroup swaps its halves, which evens out their loads.
RAPT_INLINE int thread() { return (threadIdx.x ^ (threadIdx.x & kThreads) / 2) % kThreads; }

RAPT_INLINE void warpgroup_sync() { ptx::bar_sync(1 + warpgroup(), kThreads); }

RAPT_INLINE i64 row_of(const Strided& tensor, const WorkTile& work_tile, int row) {
  return tensor.offset(work_tile.sequence.batch, work_tile.head, work_tile.sequence.q_start + row);
}

/// A thread's 16 columns of O and dO, loaded first and used later so that several are in flight.
template <Scalar kElement>
class ColumnGroup {
 public:
  RAPT_INLINE void load(const PrepareParams& params, const WorkTile& work_tile, int row,
                        int column) {
    const auto chunk_of = [&](const Strided& tensor, int element_bytes, int first) {
      return *reinterpret_cast<const ptx::Words*>(
          tensor.at<char>((row_of(tensor, work_tile, row) + first) * element_bytes));
    };
    const RowResults& results = params.results;
    if (results.residual.present) residual_ = chunk_of(results.residual, 1, column);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int first = column + kChunkColumns * chunk;
      if (first >= kConfig.value_dim) return;
      out_[chunk] = chunk_of(results.out, bytes_of(kElement), first);
      dout_[chunk] = chunk_of(params.dout, bytes_of(kElement), first);
    }
  }

  [[nodiscard]] RAPT_INLINE float dot(const PrepareParams& params) const {
    if constexpr (kElement != Scalar::float32) {
      if (params.results.residual.present) return restored_dot(params.scores.dropout.keep_scale);
    }
    return dot_with([](int /*column*/, float rounded) { return rounded; });
  }

 private:
  static constexpr int kChunkColumns = 16 / bytes_of(kElement);
  static constexpr int kChunks = kResidualGroup / kChunkColumns;

  template <class Output>
  [[nodiscard]] RAPT_INLINE float dot_with(Output output) const {
    float sum = 0;
#pragma unroll
    for (int column = 0; column < kResidualGroup; ++column)
      sum = fmaf(output(column, element(out_, column)), element(dout_, column), sum);
    return sum;
  }

  [[nodiscard]] RAPT_INLINE float restored_dot(float keep_scale) const {
    const float keep_rate = keep_scale == 0 ? 0 : ptx::rcp(keep_scale);
    return dot_with([&](int column, float rounded) {
      const float out = with_residual<kElement>(rounded, residual_of(residual_, column));
      if (!kConfig.dropout) return out;
      return snapped_to_kept_value<kElement>(rounded, out, keep_scale, keep_rate, [](float x) {
        return ptx::unpack<kElement>(ptx::pack<kElement>(x, 0), 0);
      });
    });
  }

  static RAPT_INLINE float element(const ptx::Words (&chunks)[kChunks], int column) {
    const u32 word =
        chunks[column / kChunkColumns].word[column % kChunkColumns * 4 / kChunkColumns];
    if constexpr (kElement == Scalar::float32) {
      return __uint_as_float(word);
    } else {
      return ptx::unpack<kElement>(word, column % 2);
    }
  }

  ptx::Words out_[kChunks] = {};
  ptx::Words dout_[kChunks] = {};
  ptx::Words residual_ = {};
};

/// Leaves rowsum(dO * O) for each row of the tile in `dots`. `thread` counts within the warpgroup.
RAPT_INLINE void row_dots(const PrepareParams& params, const WorkTile& work_tile, int thread,
                          float* dots) {
  constexpr int kGroups = ceil_div(kConfig.value_dim, kResidualGroup);
  constexpr int kRowLanes = kGroups <= 2 ? 2 : kGroups <= 4 ? 4 : kGroups <= 8 ? 8 : 16;
  static_assert(kQueries * kRowLanes % kThreads == 0);
  constexpr int kPassRows = kThreads / kRowLanes;
  constexpr int kPasses = min(kQueries / kPassRows, 4 / bytes_of(kConfig.type));
#pragma unroll 1
  for (int first = thread / kRowLanes; first < kQueries; first += kPasses * kPassRows) {
    float sums[kPasses] = {};
#pragma unroll 1
    for (int group = thread % kRowLanes; group < kGroups; group += kRowLanes) {
      ColumnGroup<kType> groups[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = work_tile.tile * kQueries + first + pass * kPassRows;
        if (row < work_tile.sequence.q_rows)
          groups[pass].load(params, work_tile, row, group * kResidualGroup);
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) sums[pass] += groups[pass].dot(params);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int lanes = 1; lanes < kRowLanes; lanes *= 2) {
        sums[pass] += ptx::shfl_xor(sums[pass], lanes);
      }
      if (thread % kRowLanes == 0) dots[first + pass * kPassRows] = sums[pass];
    }
  }
}

/// The key tiles that the main kernel will not skip for this tile of queries.
template <int kKeys = kConfig.keys>
RAPT_INLINE Contributors contributors_to(const PrepareParams& params, const WorkTile& work_tile) {
  const Range rows = tile_range(work_tile.tile, kQueries);
  const Range tiles = work_tile.sequence.keys_of_any(rows).tiles(kKeys);
  if constexpr (kConfig.mask == kSparseMask && kKeys % SparseMask::kSide == 0 && kKeys <= 192) {
    return contributors_among<kKeys>(tiles, params.scores.sparse_mask, work_tile.sequence.batch,
                                     work_tile.head, work_tile.tile);
  }
  const auto source = tile_source<ScoreOptions{.mask = kConfig.mask}>(params.scores);
  if constexpr (!decltype(source)::kSparse) return {tiles.begin, tiles.end - 1, tiles.size()};
  Contributors mine{tiles.end, -1, 0};
  for (int tile = tiles.begin + ptx::lane(); tile < tiles.end; tile += ptx::kWarpThreads) {
    const Range keys = tile_range(tile, kKeys);
    if (source.classify(work_tile.sequence, work_tile.head, rows, keys) != 0) {
      mine = {min(mine.first, tile), tile, mine.count + 1};
    }
  }
  return {Lanes::least(mine.first), Lanes::greatest(mine.last),
          __reduce_add_sync(ptx::kAllLanes, mine.count)};
}

/// Terms of a gradient that are all tiny are added slowly: see tiles/atomic_sum.cuh. Those of far
/// keys under ALiBi are that tiny, but vanish beside the others. A whole gradient is tiny only if
/// delta, k, q or dO is under this size, so the main kernel looks at its terms only then.
constexpr float kSmallFactor = 0x1p-40F;

/// Where 16 bytes of a row are, or null. Half the last warp's lanes sample the keys that the tile
/// sees. The others sample its q and dO, if dK and dV are summed over CTAs too.
RAPT_INLINE const char* find_sample(const PrepareParams& params, const WorkTile& work_tile) {
  constexpr int kSamples = ptx::kWarpThreads / 2;
  if (kType == Scalar::float16 || thread() < kThreads - ptx::kWarpThreads) return {};
  const Sequence& sequence = work_tile.sequence;
  const Range queries = tile_range(work_tile.tile, kQueries).intersect({0, sequence.q_rows});
  const u32 place = thread() % kSamples;
  const auto sample = [&](const Strided& tensor, int head, int start, Range rows, u32 columns) {
    const int row = start + rows.begin + static_cast<int>(u64{place} * rows.size() / kSamples);
    const u32 chunk = columns * bytes_of(kType) / 16 * place / kSamples;
    return tensor.at<char>(tensor.offset(sequence.batch, head, row) * bytes_of(kType) + 16 * chunk);
  };
  if (thread() < kThreads - kSamples) {
    const Range keys = sequence.keys_of_any(queries);
    if (keys.empty()) return {};
    const int kv_head = static_cast<u32>(work_tile.head) / params.sums.group;
    return sample(params.k, kv_head, sequence.k_start, keys, params.head_dim);
  }
  if (params.sums.splits == 1 || queries.empty()) return {};
  if (place % 2 == 0) {
    return sample(params.q, work_tile.head, sequence.q_start, queries, params.head_dim);
  }
  return sample(params.dout, work_tile.head, sequence.q_start, queries, kConfig.value_dim);
}

RAPT_INLINE bool is_small(float magnitude) { return 0 < magnitude && magnitude < kSmallFactor; }

RAPT_INLINE bool is_small(const ptx::Words& elements) {
  float largest = 0;
#pragma unroll
  for (const u32 word : elements.word) {
    if constexpr (kType == Scalar::bfloat16) {
      largest = fmaxf(largest, fabsf(ptx::unpack<kType>(word, 0)));
      largest = fmaxf(largest, fabsf(ptx::unpack<kType>(word, 1)));
    } else {
      largest = fmaxf(largest, fabsf(__uint_as_float(word)));
    }
  }
  return is_small(largest);
}

RAPT_INLINE void clear_dq(const PrepareParams& params, const WorkTile& work_tile) {
  const Strided& dq = params.sums.dq_out;
  const int chunks = params.head_dim * bytes_of(kType) / 16;
  const Range rows = tile_range(work_tile.tile, kQueries).intersect({0, work_tile.sequence.q_rows});
  for (int i = thread(); i < rows.size() * chunks; i += kThreads) {
    ptx::st_global_v4(dq.at<char>(row_of(dq, work_tile, rows.begin + i / chunks) * bytes_of(kType) +
                                  i % chunks * 16),
                      {});
  }
}

/// Three bfloat16 terms hold all 24 bits of a float.
RAPT_INLINE LseDeltaOperand::Row terms_of(float value) {
  float terms[3];
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    terms[i] = __uint_as_float(__float_as_uint(value) & 0xffff0000U);
    value = fabsf(value) < kInfinity ? value - terms[i] : 0;
  }
  return {{ptx::pack<Scalar::bfloat16>(terms[0], terms[1]),
           ptx::pack<Scalar::bfloat16>(terms[2], 0), 0, 0}};
}

/// Sums one value from each of the first `kQueries` threads, in a fixed order, into thread 0.
RAPT_INLINE float warpgroup_sum(float value, float* scratch) {
  if (thread() < kQueries) scratch[thread()] = value;
  warpgroup_sync();
  float sum = 0;
  if (thread() == 0) {
    for (int i = 0; i < kQueries; ++i) sum += scratch[i];
  }
  return sum;
}

RAPT_INLINE LseDeltaTile& lse_delta_of(const PrepareParams& params, const WorkTile& work_tile) {
  return params.sums
      .lse_delta[params.sums.number(work_tile.sequence, work_tile.head, work_tile.tile * kQueries)];
}

/// One warpgroup's shared memory.
struct Scratch {
  WorkTile work_tiles[ptx::kWarpThreads];
  int count;
  float dots[kQueries];
  bool shifted[kThreads / ptx::kWarpThreads];
  bool small[kThreads / ptx::kWarpThreads];
};

/// Ends with a barrier, after which thread 0 writes the summary.
RAPT_INLINE void prepare_tile(const PrepareParams& params, const WorkTile& work_tile, bool late,
                              Scratch& scratch) {
  const GradientSums& sums = params.sums;
  float* const dots = scratch.dots;
  const Sequence& sequence = work_tile.sequence;
  if (sequence.index < 0) return clear_dq(params, work_tile);
  const bool is_short = sequence.q_rows <= params.most_queries;
  if (!kConfig.refines && !is_short) return;
  const bool refines = kConfig.refines && is_short;

  const int row = work_tile.tile * kQueries + thread();
  const bool exists = thread() < kQueries && row < sequence.q_rows;
  const float scale_log2 = params.scores.scale_log2;
  const RowResults& results = params.results;
  RowStats stats{0, kInfinity};
  float dlse = 0;
  float ds_sum = 0;
  if (exists) {
    if (params.dlse.present) dlse = *params.dlse.at<float>(row_of(params.dlse, work_tile, row));
    if (refines) {
      ds_sum =
          *params.ds_sums.at<float>(params.ds_sums.offset(sequence.batch, work_tile.head, row));
    }
    if (results.stats.present) {
      stats = *results.stats.at<RowStats>(row_of(results.stats, work_tile, row));
    } else {
      const Strided& lse = results.lse;
      stats = given_stats<kType, kConfig.value_dim>(
          LseTerms::load(lse.at<float>(row_of(lse, work_tile, row)), lse.column), scale_log2,
          params.dout.at<u32>(row_of(params.dout, work_tile, row) * bytes_of(kType) / 4), dlse);
    }
  }
  const char* const sampled = find_sample(params, work_tile);
  const ptx::Words sample = sampled != nullptr ? ptx::ld_global_v4(sampled) : ptx::Words{};
  row_dots(params, work_tile, thread(), dots);
  scratch.shifted[thread() / ptx::kWarpThreads] = ptx::any(stats.shift != 0);
  warpgroup_sync();
  const bool shifted = scratch.shifted[0] || scratch.shifted[1];

  const i64 number = sums.number(sequence, work_tile.head, work_tile.tile * kQueries);
  auto& tile = sums.lse_delta[number];
  // A row that sees nothing has no gradient, whatever arrives for its LSE of -inf.
  const bool live = stats.offset != kInfinity;
  float delta = live ? dots[thread()] - dlse : 0;
  float sink_probability = 0;
  if (kConfig.sinks && live) {
    // Unlike `fminf`, this keeps a NaN.
    const float sink = sink_of(params.scores, work_tile.head);
    sink_probability = ptx::ex2(min(sink_exponent(sink, stats, scale_log2), 0.0F));
  }
  // With the sink's term, a row of dS sums to dlse if its delta is right.
  if (refines && live) delta += fmaf(-sink_probability, delta, ds_sum - dlse);
  const bool small = ptx::any(is_small(sample) || is_small(fabsf(delta)));
  if (thread() < kQueries) {
    const int at = lse_delta_index(thread());
    tile.offset[at] = stats.offset;
    tile.shift[at] = stats.shift;
    tile.delta[at] = delta;
    if (sums.lse_operands != nullptr) {
      const float offset = stats.offset * sums.inv_scale_log2;
      sums.lse_operands[number].offset[thread()] = terms_of(shifted ? 0 : -offset);
      sums.lse_operands[number].delta[thread()] = terms_of(-delta);
    }
  }
  if constexpr (kConfig.sinks) {
    const float dsink = warpgroup_sum(-sink_probability * delta, dots);
    if (thread() == 0) params.sink_parts[number] = dsink;
  }

  const Contributors contributors = contributors_to(params, work_tile);
  if (contributors.count == 0) clear_dq(params, work_tile);
  if (thread() < params.counters_per_tile) {
    sums.dq.counters[number * params.counters_per_tile + thread()] = 0;
  }
  scratch.small[thread() / ptx::kWarpThreads] = small;
  warpgroup_sync();
  if (thread() == 0) {
    tile.summary = {contributors.first, contributors.last, static_cast<u32>(contributors.count),
                    scratch.small[0] || scratch.small[1] || scratch.small[3],
                    int{shifted} + (late ? QuerySummary::kNotYet : 0)};
  }
}

/// Does every `stride`th tile from `index` up to `end`. Finding a tile and publishing it each take
/// as long as the tile's own work, so a warp's lanes do them for several tiles at once.
RAPT_INLINE void prepare_tiles(const PrepareParams& params, u32 index, u32 stride, u32 end,
                               bool late, Scratch& scratch) {
  constexpr int kPublishedTogether = 4;
#pragma unroll 1
  for (int count = ptx::kWarpThreads; count == ptx::kWarpThreads; index += count * stride) {
    warpgroup_sync();
    if (thread() < ptx::kWarpThreads) {
      const u32 mine = index + thread() * stride;
      scratch.count = __popc(ptx::ballot(
          mine < end && find_work_tile(params.schedule, mine, scratch.work_tiles[thread()])));
    }
    warpgroup_sync();
    count = scratch.count;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      prepare_tile(params, scratch.work_tiles[i], late, scratch);
      if (!late || (i % kPublishedTogether != kPublishedTogether - 1 && i != count - 1)) continue;
      __syncwarp();
      const int published = i - thread();
      if (thread() <= i % kPublishedTogether && scratch.work_tiles[published].sequence.index >= 0) {
        ptx::red_release_add(&lse_delta_of(params, scratch.work_tiles[published]).summary.shifted,
                             -QuerySummary::kNotYet);
      }
    }
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(PrepareConfig::kThreads, 1)
    rapt_prepare_backward(const __grid_constant__ PrepareParams params) {
  __shared__ Scratch scratch[PrepareConfig::kWarpgroups];
  const LateTiles late = params.late;
  ptx::wait_for_previous_kernel();
  if (late.blocks == 0) ptx::launch_dependents();
  if (!params.guard.passes()) return;
  for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < params.counter_count;
       i += gridDim.x * blockDim.x) {
    params.counters[i] = 0;
  }

  const u32 late_stride = late.blocks * PrepareConfig::kWarpgroups;
  const u32 first_late = late.first + warpgroup() * late.blocks + blockIdx.x;
  const bool stays = blockIdx.x < late.blocks;
  WorkTile work_tile;
#pragma unroll 1
  for (u32 index = first_late + thread() * late_stride;
       stays && find_work_tile(params.schedule, index, work_tile);
       index += kThreads * late_stride) {
    if (work_tile.sequence.index >= 0)
      lse_delta_of(params, work_tile).summary.shifted = QuerySummary::kNotYet;
  }

#pragma unroll 1
  for (bool is_late = false;; is_late = true) {
    prepare_tiles(params, is_late ? first_late : warpgroup() * gridDim.x + blockIdx.x,
                  is_late ? late_stride : gridDim.x * PrepareConfig::kWarpgroups,
                  is_late ? ~0U : late.first, is_late, scratch[warpgroup()]);
    if (is_late || late.blocks == 0) return;
    ptx::publish_and_launch_dependents();
    if (!stays) return;
  }
}

}  // namespace rapt::cuda
