// Attention forward for a few queries over many keys, on any GPU from compute capability 8.0 on.
//
// The cost is that of reading the cache, so the kernel is built to read it once and never pause.
// The rows of a block's fragments are the queries of all the heads that share one key head. Q stays
// in registers. Each crew of warps streams its own keys through its own ring, with an online
// softmax of its own, and the crews meet only to join their results. Two blocks may share
// a multiprocessor, so that one has loads in flight while the other starts or ends a piece of work.
//
// shares.cuh says which keys a block takes, and merge.cu joins what several blocks made of one row.

#include "cuda/families/decode/partial.cuh"
#include "cuda/families/decode/products.cuh"

namespace rapt::cuda::decode {

template <Config kConfig>
class Attend {
 public:
  /// `member` is the block's number within its team.
  RAPT_INLINE Attend(const Params& params, u32 member) : params_(params) {
    const int first = divmod(member, params.division.head_tiles) * params.division.heads;
    kv_head_ = member;
    first_head_ = kv_head_ * params.group + first;
    heads_ = min(params.division.heads, params.group - first);
  }

  RAPT_INLINE void run(const Piece& piece) const {
    u32 crew = ptx::warp();
    const int column_warp = divmod(crew, kConfig.column_warps);
    const int first_row = divmod(crew, kConfig.row_warps) * kWarpRows;
    const int rows = piece.queries.size() * heads_;
    const Sequence& sequence = piece.sequence;

    Ring<kConfig> ring(params_, piece, {first_head_, first_head_ + heads_}, kv_head_, crew);
    // Without lengths to read, all up to here overlaps the kernel before.
    if (!kConfig.varlen) ptx::follow_previous_kernel();
    Math math(column_warp);
    Row own[2];
    float descale = 1;
    ring.fill([&] {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row + lane_row() + 8 * half;
        u32 query = min(row, rows - 1);
        const int head = first_head_ + split_row(piece, query);
        own[half] = {head, piece.queries.begin + static_cast<int>(query)};
        math.load_query(params_.q, half,
                        params_.q.offset(sequence.batch, head, sequence.q_start + own[half].query),
                        row < rows);
      }
#pragma unroll
      for (int which = 0; kConfig.fp8 && which < 2; ++which) {
        descale *= descale_at(params_.descale[which], sequence.batch, kv_head_);
      }
    });
    math.convert_queries(descale);

    const RowScores<kConfig.scores, kKeys> rules(params_.scores, sequence, piece.queries, own);
    OnlineSoftmax<Math::kElement> softmax;
    float out[Math::kColumns / 2] = {};
    ring.for_each([&](int first_key, const auto& keys, const auto& values) {
      if (kConfig.row_warps > 1 && first_row >= rows) return;
      float scores[kKeys / 2] = {};
      u32 weights[kKeys / 4];
      math.multiply_keys(scores, keys);
      rules.apply(scores, first_key);
      softmax.next_tile(scores, weights, out, params_.scores.scale_log2);
      rules.drop(weights, first_key);
      math.add_values(out, weights, values);
    });

    const bool bad = __syncthreads_or(ring.met_bad_page() || skips_bad_page(piece)) != 0;
    if (bad) *params_.status = 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Weight weight{softmax.max(half), softmax.sum(half)};
      const int row = first_row + lane_row() + 8 * half;
      if (row >= rows) continue;
      Math::store_row(result(crew, row) + column_warp * Math::kColumns, out, half);
      if (column_warp == 0 && lane_column() == 0) {
        weight_of(crew, row) = bad ? Weight::bad() : weight;
      }
    }
    __syncthreads();
    join_crews(piece);
    __syncthreads();
  }

  /// Gives rows that no sequence uses their zeros, or NaN if they are `bad`.
  RAPT_INLINE void clear(const JobRows& rows, bool bad) const {
    const u32 pair = bad ? ~0U : 0;  // All bits set is a NaN in both 16-bit types.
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
        u16* const first = out.at<u16>(out.offset(rows.batch, head, row));
        quads.for_each([&](int column) {
          *reinterpret_cast<uint2*>(first + column) = {pair, pair};
        });
      });
    }
  }

 private:
  using Math = Products<kConfig>;
  static constexpr int kKeys = kConfig.crew_keys;

  /// Turns a row into its query, and returns its head, both counted from the block's first.
  [[nodiscard]] RAPT_INLINE int split_row(const Piece& piece, u32& row) const {
    if (piece.queries.size() > 1) return divmod(row, heads_);
    const int head = row;
    row = 0;
    return head;
  }

  static RAPT_INLINE float* result(int crew, int row) {
    return &ptx::shared_object<float>(ptx::dynamic_shared() +
                                      (crew * kConfig.rows() + row) * kConfig.result_pitch());
  }
  static RAPT_INLINE Weight& weight_of(int crew, int row) {
    return *reinterpret_cast<Weight*>(result(crew, row) + kConfig.result_columns());
  }

  /// A sequence is bad even if the page holds only keys that none of its queries sees.
  [[nodiscard]] RAPT_INLINE bool skips_bad_page(const Piece& piece) const {
    if (!kConfig.paged || !piece.first) return false;
    const Sequence& sequence = piece.sequence;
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
    int step;

    template <class Visit>
    RAPT_INLINE void for_each(Visit visit) const {
#pragma unroll 2
      for (int column = first; column < kConfig.value_dim; column += step) visit(column);
    }
  };

  /// Calls `visit(row, quads)` on as many threads for each row as the block has to spare.
  template <class Visit>
  static RAPT_INLINE void for_each_row(int rows, Visit visit) {
    static_assert(kConfig.rows() <= kConfig.threads());
    const int shift = __clz(rows - 1) - __clz(kConfig.threads() - 1);
    const int row = threadIdx.x >> shift;
    const int first = threadIdx.x - (row << shift);
    if (row < rows) visit(row, Quads{first * kQuad, kQuad << shift});
  }

  RAPT_INLINE void join_crews(const Piece& piece) const {
    const JobRows job = piece.rows();
    for_each_row(job.count * heads_, [&](int row, const Quads& quads) {
      Weight weights[kConfig.crews()];
#pragma unroll
      for (int crew = 0; crew < kConfig.crews(); ++crew) weights[crew] = weight_of(crew, row);
      const Join all(weights, params_.scores.scale_log2);
      const auto quad_at = [&](int column) {
        return all.combine_quad(
            [&](int crew) { return *reinterpret_cast<float4*>(result(crew, row) + column); });
      };
      u32 query = row;
      const int head = first_head_ + split_row(piece, query);
      if (piece.slot < 0) {
        const FinishedRow out(params_, all.weight(), job.batch, head, job.first + query,
                              quads.first == 0);
        quads.for_each([&](int column) { out.write(column, quad_at(column)); });
      } else {
        const i64 part = params_.part_row(piece.slot, query, head);
        float* const values = params_.parts.values + part * kConfig.value_dim;
        if (quads.first == 0) params_.parts.weights[part] = all.weight();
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
  u32 team = blockIdx.x;
  const int member = divmod(team, gridDim.x / params.division.teams);
  const Attend<kDecode> attend(params, member);
  if (kDecode.varlen) ptx::follow_previous_kernel();
  Share<kDecode> share(params, team, member == 0 && params.division.most_parts > 1);
  share.for_each([&](const Piece& piece) { attend.run(piece); },
                 [&](const JobRows& rows, bool bad) { attend.clear(rows, bad); });
}

}  // namespace rapt::cuda::decode
