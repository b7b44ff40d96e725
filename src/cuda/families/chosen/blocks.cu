// Attention forward over lists of chosen blocks, for Hopper and small GQA groups.
//
// With 16 heads to a list, a kernel that takes one query at a time does 16 FLOPs for each byte from
// L2, and is bound by that. But neighbouring queries choose many of the same blocks, and even
// random lists overlap. So a CTA keeps the outputs of as many queries as its registers hold, and
// loads the union of their blocks once: see block_stream.cuh. A fragment is 16 heads of one query,
// and its warp multiplies just the tiles in that query's list, in ascending order. Q stays in
// shared memory.

#include "cuda/families/chosen/block_stream.cuh"
#include "cuda/families/chosen/epilogue.cuh"
#include "cuda/kernels/mma_sync/operand.cuh"
#include "cuda/kernels/ptx/mma.cuh"

namespace rapt::cuda::chosen {
namespace {

constexpr auto kConfig = RAPT_CONFIG(BlocksConfig);
constexpr Scalar kType = kConfig.scores.type;
constexpr int kKeys = BlocksConfig::kKeys;
constexpr int kCount = round_up(kConfig.value_dim, 16) / 2;
constexpr int kDepth = round_up(kConfig.head_dim, 16);
using Stream = BlockStream<kConfig>;
using portable::Quarters;

/// A fragment's output and online softmax.
struct Partial {
  float out[kCount] = {};
  OnlineSoftmax<kType> softmax;
};

RAPT_INLINE u32 q_address() { return ptx::dynamic_shared() + kConfig.shared_map().q; }

RAPT_INLINE auto queries_of(int fragment) {
  return portable::Operand<kConfig.q()>(q_address()).from_row(fragment * kTileHeads);
}

/// The keys that each fragment's query sees.
RAPT_INLINE Range& seen_by(int fragment) {
  constexpr u32 kAt = kConfig.shared_map().seen;
  return ptx::shared_object<Range>(ptx::dynamic_shared() + kAt + fragment * sizeof(Range));
}

RAPT_INLINE void load_queries(const Params& params, const WorkTile& work_tile, int fragment) {
  constexpr TileShape kRows{kTileHeads, kConfig.q().tile.columns, 2, kConfig.q().tile.span};
  using Loader = portable::RowLoader<kRows, ptx::kWarpThreads>;
  const Loader loader{static_cast<u32>(ptx::lane())};
  const Sequence& sequence = work_tile.sequence;
  const QueryHeads own(params, work_tile, fragment);
  const Strided& q = params.q.layout;
#pragma unroll
  for (int pass = 0; pass < Loader::kPasses; ++pass) {
    const int head = own.heads.begin + loader.row(pass);
    queries_of(fragment).load_row(
        loader, pass, q.at<u16>(q.offset(sequence.batch, head, sequence.q_start + own.query)),
        head < own.heads.end, 0);
  }
  if (ptx::lane() == 0) seen_by(fragment) = sequence.keys_of_any({own.query, own.query + 1});
}

template <int kScores>
RAPT_INLINE void mask(float (&scores)[kScores], int fragment, int first_key) {
  const Range seen = seen_by(fragment);
  keep_columns(scores, {seen.begin - first_key, seen.end - first_key});
}

template <int kScores>
RAPT_INLINE void gemm_qk(float (&scores)[kScores], int fragment, u32 tile) {
  const auto queries = queries_of(fragment).blocks<Quarters::down_first, false>();
  const auto keys = portable::Operand<kConfig.k()>(tile).blocks<Quarters::across_first, false>();
#pragma unroll
  for (int column = 0; column < kDepth; column += 16) {
    u32 left[1][4];
    queries.read(left, 0, column);
#pragma unroll
    for (int key = 0; key < 2 * kScores; key += 16) {
      u32 right[1][4];
      keys.read(right, key, column);
      ptx::mma<kType>(scores + key / 2, left[0], right[0]);
      ptx::mma<kType>(scores + key / 2 + 4, left[0], right[0] + 2);
    }
  }
}

template <int kPairs>
RAPT_INLINE void gemm_pv(float (&out)[kCount], const u32 (&probabilities)[kPairs], u32 tile) {
  const auto values = portable::Operand<kConfig.v()>(tile).blocks<Quarters::down_first, true>();
#pragma unroll
  for (int key = 0; key < 4 * kPairs; key += 16) {
#pragma unroll
    for (int column = 0; column < 2 * kCount; column += 16) {
      u32 right[1][4];
      values.read(right, key, column);
      ptx::mma<kType>(out + column / 2, probabilities + key / 4, right[0]);
      ptx::mma<kType>(out + column / 2 + 4, probabilities + key / 4, right[0] + 2);
    }
  }
}

RAPT_INLINE void visit_tile(const Stream& stream, Visit visit, int fragment, Partial& partial,
                            float scale_log2) {
  const u32 load = 2 * visit.place();
  float scores[kKeys / 2] = {};
  gemm_qk(scores, fragment, Stream::wait(load));
  stream.release(load);
  if (visit.is_partial()) mask(scores, fragment, Stream::first_key(visit.place()));
  u32 probabilities[kKeys / 4];
  partial.softmax.next_tile(scores, probabilities, partial.out, scale_log2);
  gemm_pv(partial.out, probabilities, Stream::wait(load + 1));
  stream.release(load + 1);
}

RAPT_INLINE void write(const Params& params, const WorkTile& work_tile, int fragment,
                       Partial& partial) {
  const Sequence& sequence = work_tile.sequence;
  const QueryHeads own(params, work_tile, fragment);
  if (ptx::any(own.heads.empty())) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const RowTotals totals = partial.softmax.totals(half, params.scores.scale_log2);
    const int head = own.heads.begin + lane_row() + 8 * half;
    const float factor =
        finish_row<false>(params, sequence, min(head, own.heads.end - 1), own.query,
                          {totals.max, totals.sum}, Stream::has_bad_entry(fragment),
                          head < own.heads.end && lane_column() == 0)
            .factor();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (half_of(i) == half) partial.out[i] = partial.out[i] * totals.factor() * factor;
    }
  }
  const auto span_of = [&](const Strided& tensor, int bytes, int columns) -> RowSpan {
    const i64 first = tensor.offset(sequence.batch, own.heads.begin, sequence.q_start + own.query);
    return {tensor.at<char>(first * bytes), tensor.head * bytes, own.heads.size(), columns * bytes};
  };
  store_fragment<kType>(span_of(params.out, 2, kConfig.value_dim), Unstaged{}, partial.out, 1);
  if (params.residual.present)
    store_residuals<kType>(span_of(params.residual, 1, 2 * kCount), Unstaged{}, partial.out);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), 1)
    rapt_chosen_blocks(const __grid_constant__ Params params) {
  // It is in shared memory, since the mainloop has no registers to spare.
  static_assert(sizeof(WorkTile) <= BlocksConfig::kWorkTileBytes);
  constexpr u32 kWorkTile = kConfig.shared_map().work_tile;
  auto& kept = ptx::shared_object<WorkTile>(ptx::dynamic_shared() + kWorkTile);
  ptx::follow_previous_kernel();
  WorkTile work_tile;
  if (!find_work_tile(params.schedule.tiles, blockIdx.x, work_tile)) return;
  if (threadIdx.x == 0) kept = work_tile;
  const int warp = ptx::warp();
  load_queries(params, work_tile, warp);
  ptx::cp_async_commit();
  const Stream stream(params);
  stream.start(work_tile, [] { ptx::cp_async_wait<0>(); });

  Partial partial;
#pragma unroll 1
  for (int index = 0;; ++index) {
    const Visit visit = Stream::visit(warp, index);
    if (!visit.exists()) break;
    visit_tile(stream, visit, warp, partial, params.scores.scale_log2);
  }
  write(params, kept, ptx::thread_here() / ptx::kWarpThreads, partial);
}

}  // namespace rapt::cuda::chosen
