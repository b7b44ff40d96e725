// Attention backward on Hopper, for sequences whose keys all fit one tile.
//
// A block holds the keys and values of one head and takes its queries a slab of 64 at a time. With
// whole rows of scores at hand it can redo the softmax, and find the row term dO . O as the sum of
// P dP. So it needs nothing from forward and no pass before it, and every tensor is read or written
// once. A step has three phases, with a barrier between them:
//
//   1. S = Q K' and dP = dO V', and each row's maximum and sums
//   2. P and dS, into the two scratch tiles
//   3. dQ = dS K, which is complete; dV += P' dO and dK += dS' Q, which stay in registers
//
// S, dP, dK and dV take two registers a thread for each key, so beyond about a hundred keys two
// warpgroups share the keys out. They then exchange their sums after the first phase, and the first
// makes dQ while the second starts the loads. The phases do not overlap: up to 128 keys, all three
// together take about as long as their bytes do. Where the heads are too few to fill the GPU, items
// split the queries, and sum_splits.cu follows.

#include "cuda/kernels/short/key_gradient.cuh"
#include "cuda/kernels/short/scorer.cuh"
#include "cuda/kernels/tiles/store.cuh"

namespace rapt::cuda::few_keys {
namespace {

constexpr auto kConfig = RAPT_CONFIG(BackwardConfig);
constexpr auto kShared = kConfig.shared_map();
constexpr Tiling kTiling = kConfig;
constexpr Scalar kType = kConfig.scores.type;
constexpr int kGroups = kConfig.warpgroups;
constexpr int kKeys = kConfig.own_keys();
constexpr int kCount = kKeys / 2;
constexpr TileShape kWeights = kConfig.weight_tile();
static_assert(!kConfig.scores.softcap, "its slopes would be a third fragment");

using Rules = Scorer<kTiling>::Rules;
using Scores = Scorer<kTiling>::Scores;

/// The lengths of a ragged batch leave much of a tile empty, so there the work goes a chunk of
/// registers at a time, and ends with the keys.
constexpr int kChunk = kConfig.ragged && kCount % 16 == 0 ? 16 : kCount;

template <class Work>
RAPT_INLINE void for_each_chunk(int keys, Work work) {
#pragma unroll
  for (int first = 0; first < kCount; first += kChunk) {
    if (first > 0 && 2 * first >= keys) return;
    work(first);
  }
}

template <class Work>
RAPT_INLINE void for_each_register(int keys, Work work) {
  for_each_chunk(keys, [&](int first) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) work(first + i);
  });
}

/// Where a step's queries lie.
struct Slab {
  int head;
  int row;
};

/// What turns a row's weights into probabilities, and its row term.
struct RowTerms {
  float factor;
  float delta;
};

/// A row that sees nothing has no maximum to subtract.
RAPT_INLINE float finite_max(float max) { return max == -kInfinity ? 0 : max; }

RAPT_INLINE float dot(const ptx::Words& a, const ptx::Words& b, float sum) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    sum = fmaf(ptx::unpack<kType>(a.word[i / 2], i % 2), ptx::unpack<kType>(b.word[i / 2], i % 2),
               sum);
  }
  return sum;
}

class Backward {
 public:
  explicit RAPT_INLINE Backward(const BackwardParams& params)
      : params_(params),
        feed_(params),
        scorer_(params.scores, feed_.item(0).first, warp_row(), key()) {}

  RAPT_INLINE void run() {
    feed_.for_each_item([&](u32 number, const BackwardItem& item) {
      Dk dk(key(), warp_row());
      Dv dv(key(), warp_row());
      const Sequence& sequence = item.first.sequence;
      Slab slab{ptx::uniform(item.first.head), ptx::uniform(item.first.tile) * kSlabRows};
      const int queries = ptx::uniform(sequence.q_rows);
      feed_.wait_for_keys(number);
      feed_.wait_for_values(number);
#pragma unroll 1
      for (int left = ptx::uniform(item.steps); left > 0; --left, ++step_) {
        if (is_told()) read_given(sequence, slab);
        Scores ds = {};
        write_weights(number, sequence, slab, ds);
        multiply_weights(number, sequence, slab, left == 1, ds, dk, dv);
        slab = slab.row + kSlabRows < queries ? Slab{slab.head, slab.row + kSlabRows}
                                              : Slab{slab.head + 1, 0};
      }
      store(item, dk, dv);
    });
    ptx::bulk_wait_group_read();
    if constexpr (kConfig.bias_sums == BiasSums::in_registers) store_bias_part();
  }

 private:
  using Dk = KeyGradient<kConfig, kConfig.head_dim>;
  using Dv = KeyGradient<kConfig, kConfig.value_dim>;

  /// The first two phases. They leave dS in `dp`.
  RAPT_INLINE void write_weights(u32 number, const Sequence& sequence, Slab slab, Scores& dp) {
    float products[kCount] = {};
    float dp_products[kCount] = {};
    feed_.wait_for_queries(step_);
    ptx::wgmma_fence();
    multiply<kType, kConfig.head_dim>(
        products, Operand<kConfig.q_tile(), Over::columns>(feed_.q(step_)),
        Operand<kConfig.k_tile(), Over::columns>(feed_.k(number), key()), false);
    ptx::wgmma_commit();
    multiply<kType, kConfig.value_dim>(
        dp_products, Operand<kConfig.dout_tile(), Over::columns>(feed_.dout(step_)),
        Operand<kConfig.v_tile(), Over::columns>(feed_.v(number), key()), false);
    ptx::wgmma_commit();
    const Rules rules = scorer_.rules(sequence, slab.head, slab.row + warp_row());
    const int keys = kChunk < kCount ? ptx::uniform(sequence.k_rows) - key() : kKeys;

    ptx::wgmma_wait<1>();
    Scores p = {};
    take(products, p);
    scorer_.apply(rules, sequence, feed_.bias(step_, group(), warp_row()), p);
    RowSums sums[2];
    weigh(p, keys, sums);

    // This passes at once, but keeps ptxas 13.0 from moving the wait for dP above the weights.
    feed_.wait_for_queries(step_);
    ptx::wgmma_wait<0>();
    take(dp_products, dp);
    rules.centre(dp, [](int) { return 0.0F; });
    sum_rows(sums, &RowSums::weighted_dp, keys,
             [&](int i, float sum) { return fmaf(p[i], dp[i], sum); });

    if constexpr (kGroups > 1) {
      row_sums(group(), 0) = sums[0];
      row_sums(group(), 1) = sums[1];
    }
    ptx::bulk_wait_group_read();  // The last item's dK and dV have left the scratch tiles.
    __syncthreads();
    const RowTerms rows[2] = {row_terms(sums[0], 0), row_terms(sums[1], 1)};
    for_each_chunk(keys, [&](int first) {
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        const int i = first + j;
        p[i] *= rows[half_of(i)].factor;
        dp[i] = p[i] * (dp[i] - rows[half_of(i)].delta);
      }
      write_transposed<kWeights, 2 * kChunk>(ds_tile(), key() + 2 * first, warp_row(), [&](int i) {
        return ptx::pack<kType>(dp[first + 2 * i], dp[first + 2 * i + 1]);
      });
    });
    u32 kept[Rules::kCount / 2];
    pack_fragment<kType>(p, kept);
    rules.drop(kept);
    write_transposed<kWeights, kKeys>(p_tile(), key(), warp_row(), [&](int i) { return kept[i]; });
    ptx::fence_proxy_async();
    __syncthreads();
    feed_.replace_bias();
  }

  RAPT_INLINE void add_bias_gradient(const Sequence& sequence, Slab slab, const Scores& ds) {
    static_assert(kConfig.bias_sums == BiasSums::none || kChunk == kCount);
    if constexpr (kConfig.bias_sums == BiasSums::in_registers) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) dbias_[i] += ds[i];
    } else if constexpr (kConfig.bias_sums == BiasSums::in_l2) {
      if (slab.row + warp_row() >= ptx::uniform(sequence.q_rows)) return;
      const Strided& sums = afresh(params_.bias_sums, step_);
      float* const own =
          sums.at<float>(sums.offset(sequence.batch, slab.head, slab.row / kSlabRows)) +
          bias_sum_slot(key(), ptx::thread_here() % ptx::kWarpgroupThreads);
#pragma unroll
      for (int i = 0; i < kCount; i += 4) ptx::red_add<4>(own + bias_sum_slot(2 * i, 0), ds + i);
    }
  }

  static RAPT_INLINE void take(float (&finished)[kCount], Scores& values) {
    ptx::pin(finished);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = finished[i];
  }

  /// Turns scores into weights. The maximum is subtracted before anything is rounded, so the
  /// largest weighs exactly 1, and a row that attends to one key gets the gradient 0.
  RAPT_INLINE void weigh(Scores& scores, int keys, RowSums (&sums)[2]) const {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    float max[4] = {scores[0], scores[1], scores[2], scores[3]};
    for_each_register(keys, [&](int i) { max[i % 4] = fmaxf(max[i % 4], scores[i]); });
    sums[0].max = across_row(fmaxf(max[0], max[1]), larger);
    sums[1].max = across_row(fmaxf(max[2], max[3]), larger);
    sum_rows(sums, &RowSums::weight, keys, [&](int i, float sum) {
      scores[i] = weight(scores[i], sums[half_of(i)].max);
      return sum + scores[i];
    });
  }

  [[nodiscard]] RAPT_INLINE float weight(float score, float max) const {
    return ptx::ex2((score - finite_max(max)) * params_.scores.to_exponent);
  }

  template <class Add>
  static RAPT_INLINE void sum_rows(RowSums (&sums)[2], float RowSums::*field, int keys, Add add) {
    float parts[2] = {-0.0F, -0.0F};
    for_each_register(keys, [&](int i) { parts[half_of(i)] = add(i, parts[half_of(i)]); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums[half].*field = across_row(parts[half], [](float a, float b) { return a + b; });
    }
  }

  [[nodiscard]] RAPT_INLINE RowTerms row_terms(const RowSums& own, int half) const {
    RowSums all = own;
    float own_share = 1;
    if constexpr (kGroups > 1) {
      const RowSums other = row_sums(1 - group(), half);
      all.max = fmaxf(own.max, other.max);
      own_share = weight(own.max, all.max);
      const float other_share = weight(other.max, all.max);
      all.weight = fmaf(own.weight, own_share, other.weight * other_share);
      all.weighted_dp = fmaf(own.weighted_dp, own_share, other.weighted_dp * other_share);
    }
    const float inverse = ptx::rcp(all.weight);
    RowTerms row{own_share * inverse, all.weighted_dp * inverse};
    if (is_told()) {
      const GivenRow told = given(lane_query(half));
      if (params_.lse.present) {
        // More keys can only lower a probability, however the rounding of a huge LSE fell.
        const float max = __fmul_rn(own.max, params_.scores.to_exponent * kLn2);
        row = {fminf(row.factor, ptx::ex2((max - told.lse) * kLog2E)), 0};
      }
      row.delta += told.delta;
    }
    // A row that sees nothing has no gradient, whatever arrives for its LSE of -inf.
    return all.weight == 0 ? RowTerms{0, 0} : row;
  }

  [[nodiscard]] RAPT_INLINE bool is_told() const {
    return params_.lse.present || params_.dlse.present;
  }

  /// A thread for each row. Only callers who merge or differentiate the LSE come here.
  RAPT_INLINE void read_given(const Sequence& sequence, Slab slab) const {
    const BackwardParams& params = afresh(params_, step_);
    const int thread = ptx::thread_here();
    const auto element = [&](const Strided& tensor) {
      return tensor.offset(sequence.batch, slab.head, sequence.q_start + slab.row + thread);
    };
    GivenRow row{kInfinity, 0};
    if (thread < lesser(kSlabRows, sequence.q_rows - slab.row)) {
      if (params.lse.present) {
        row.lse = *params.lse.at<float>(element(params.lse));
        const u16* const out = params.out.at<u16>(element(params.out));
        const u16* const dout = params.dout.layout.at<u16>(element(params.dout.layout));
#pragma unroll 4
        for (int column = 0; column < kConfig.value_dim; column += 8) {
          row.delta =
              dot(ptx::ld_global_v4(out + column), ptx::ld_global_v4(dout + column), row.delta);
        }
      }
      if (params.dlse.present) row.delta -= *params.dlse.at<float>(element(params.dlse));
    }
    if (thread < kSlabRows) given(thread) = row;
    __syncwarp();
  }

  /// Starts a product over the blocks of 16 terms that are in use. It goes backwards, since ptxas
  /// 13.0 adds an empty product to a group whose last one is conditional.
  template <int kTerms, class Step>
  static RAPT_INLINE void start_product(int terms, Step step) {
#pragma unroll
    for (int block = kTerms / 16 - 1; block >= 0; --block) {
      if (block > 0 && 16 * block >= terms) continue;
      ptx::wgmma_fence();
      step(block);
    }
    ptx::wgmma_commit();
  }

  /// The third phase.
  RAPT_INLINE void multiply_weights(u32 number, const Sequence& sequence, Slab slab, bool last,
                                    const Scores& ds, Dk& dk, Dv& dv) {
    const int queries = ptx::uniform(sequence.q_rows) - slab.row;
    const auto start_sums = [&] {
      start_product<kSlabRows>(queries, [&](int block) {
        dv.add(p_tile(), feed_.dout(step_), block);
        dk.add(ds_tile(), feed_.q(step_), block);
      });
    };
    const auto start_loads = [&] {
      if constexpr (kConfig.lag() > 0) feed_.replace_queries(step_ - 1);
      if (last) feed_.replace_values(number);
    };

    dk.pin();
    dv.pin();
    if (group() == 0) {
      float dq[kConfig.head_dim / 2] = {};
      const Operand<kWeights, Over::rows> weights(ds_tile());
      const Operand<kConfig.k_tile(), Over::rows> k(feed_.k(number));
      if constexpr (kChunk < kCount) {
        ptx::pin(dq);
        start_product<kConfig.keys()>(ptx::uniform(sequence.k_rows), [&](int block) {
          hopper::multiply_step<kType>(dq, weights, k, block, true);
        });
      } else {
        ptx::wgmma_fence();
        multiply<kType, kConfig.keys()>(dq, weights, k, false);
        ptx::wgmma_commit();
      }
      start_sums();
      const RowSpan rows =
          RowSpan::of(afresh(params_.dq, step_), 2, sequence.batch, slab.head, sequence.q_start,
                      sequence.q_rows, slab.row + warp_row(), {0, kConfig.head_dim});
      if constexpr (kGroups == 1) start_loads();
      add_bias_gradient(sequence, slab, ds);
      ptx::wgmma_wait<1>();
      ptx::pin(dq);
      const u32 staging = base_ + kShared.staging + warp_ * kStoreStaging.bytes();
      store_fragment<kType>(rows, staging, dq, params_.scores.rule.scale);
      ptx::wgmma_wait<0>();
    } else {
      start_sums();
      start_loads();
      add_bias_gradient(sequence, slab, ds);
      ptx::wgmma_wait<0>();
    }
    dk.pin();
    dv.pin();
    if (last || kConfig.lag() == 0) __syncthreads();
    if constexpr (kConfig.lag() == 0) feed_.replace_queries(step_);
    if (last) feed_.replace_keys(number);
  }

  RAPT_INLINE void store(const BackwardItem& item, const Dk& dk, const Dv& dv) const {
    const float dk_factor = params_.scores.rule.scale;
    const float dv_factor = kConfig.scores.dropout ? params_.scores.dropout.keep_scale : 1;
    if constexpr (kConfig.split) {
      const BackwardParams& params = afresh(params_, step_);
      dk.store_part(params.dk_parts, item, params.group, dk_factor);
      dv.store_part(params.dv_parts, item, params.group, dv_factor);
    } else {
      dk.stage(ds_tile(), dk_factor);
      dv.stage(p_tile(), dv_factor);
      ptx::fence_proxy_async();
      __syncthreads();
      if (feed_.moves(kK)) {
        hopper::in_one_lane([&] { Dk::store(ds_tile(), params_.dk, item.transfers[kDk].place); });
      } else if (feed_.moves(kV)) {
        hopper::in_one_lane([&] { Dv::store(p_tile(), params_.dv, item.transfers[kDv].place); });
      }
    }
  }

  RAPT_INLINE void store_bias_part() const {
    const Sequence& shape = params_.schedule.shape;
    float* const part = params_.bias_sums.at<float>(i64{blockIdx.x} * shape.q_rows * shape.k_rows);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = lane_query(half_of(i));
      const int column = key() + lane_column() + column_of(i);
      ptx::st_global_if(row < shape.q_rows && column < shape.k_rows,
                        part + row * shape.k_rows + column, dbias_[i]);
    }
  }

  [[nodiscard]] RAPT_INLINE int group() const { return kGroups > 1 ? warp_ / 4 : 0; }
  [[nodiscard]] RAPT_INLINE int key() const { return group() * kKeys; }
  [[nodiscard]] RAPT_INLINE int warp_row() const { return warp_ % 4 * kWarpRows; }
  [[nodiscard]] RAPT_INLINE int lane_query(int half) const {
    return warp_row() + lane_row(ptx::lane_here()) + 8 * half;
  }

  [[nodiscard]] RAPT_INLINE u32 p_tile() const { return base_ + kShared.scratch; }
  [[nodiscard]] RAPT_INLINE u32 ds_tile() const {
    return p_tile() + kConfig.scratch_tile().bytes();
  }
  [[nodiscard]] RAPT_INLINE RowSums& row_sums(int group, int half) const {
    return ptx::shared_object<RowSums>(base_ + kShared.sums +
                                       (group * kSlabRows + lane_query(half)) * sizeof(RowSums));
  }
  [[nodiscard]] RAPT_INLINE GivenRow& given(int query) const {
    return ptx::shared_object<GivenRow>(base_ + kShared.given + query * sizeof(GivenRow));
  }

  const BackwardParams& params_;
  u32 base_ = ptx::dynamic_shared();
  u32 warp_ = ptx::warp();
  Feed<kConfig, BackwardParams, BackwardItem> feed_;
  Scorer<kTiling> scorer_;
  u32 step_ = 0;
  float dbias_[kCount] = {};
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), kConfig.blocks_per_sm)
    rapt_short_backward(const __grid_constant__ BackwardParams params) {
  Backward(params).run();
}

}  // namespace rapt::cuda::few_keys
