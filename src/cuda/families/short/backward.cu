// Attention backward on Hopper, for sequences whose keys all fit one tile.
//
// A block holds the keys and values of one head and takes its queries a slab of 64 at a time. With
// whole rows of scores at hand it can redo the softmax, and find the row term dO . O as the sum of
// P dP. So it needs nothing from forward and no pass before it, and every tensor is read or written
// once. A step has three phases, with a barrier between them:
//
//   1. S = Q K' and dP = dO V', and each row's maximum and sums: see whole_rows.cuh
//   2. P and dS, into the two scratch tiles
//   3. dQ = dS K, which is complete; dV += P' dO and dK += dS' Q, which stay in registers
//
// S, dP, dK and dV take two registers a thread for each key, so beyond about a hundred keys two
// warpgroups share the keys out. They then exchange their sums after the first phase, and the first
// makes dQ while the second starts the loads. The phases do not overlap: up to 128 keys, all three
// together take about as long as their bytes do. Where the heads are too few to fill the GPU, items
// split the queries, and sum_splits.cu follows.

#include "cuda/families/short/bias_gradient.cuh"
#include "cuda/families/short/key_gradient.cuh"
#include "cuda/families/short/scorer.cuh"
#include "cuda/families/short/whole_rows.cuh"
#include "cuda/kernels/tiles/store.cuh"

namespace rapt::cuda::short_keys {
namespace {

constexpr auto kConfig = RAPT_CONFIG(BackwardConfig);
constexpr auto kShared = kConfig.shared_map();
constexpr Tiling kTiling = kConfig;
constexpr Scalar kType = kConfig.scores.type;
constexpr int kGroups = kConfig.warpgroups;
constexpr int kKeys = Seat<kConfig>::kKeys;
constexpr int kCount = Seat<kConfig>::kCount;
constexpr int kChunk = Seat<kConfig>::kChunk;
constexpr TileShape kWeights = kConfig.weight_tile();
static_assert(kConfig.scores.program.has_unit_derivative(), "another would be a third fragment");

using Rules = Scorer<kTiling>::Rules;
using Scores = Scorer<kTiling>::Scores;

class Backward {
 public:
  explicit RAPT_INLINE Backward(const BackwardParams& params)
      : params_(params),
        feed_(params),
        scorer_(params.scores, feed_.item(0).first, seat_.row(), seat_.key()) {}

  RAPT_INLINE void run() {
    feed_.for_each_work_tile([&](u32 number, const BackwardItem& item) {
      Dk dk(seat_.key(), seat_.row());
      Dv dv(seat_.key(), seat_.row());
      const Sequence& sequence = item.first.sequence;
      Slab slab{ptx::uniform(item.first.head), ptx::uniform(item.first.tile) * kWarpgroupRows};
      const int queries = ptx::uniform(sequence.q_rows);
      feed_.wait_for_keys(number);
      feed_.wait_for_values(number);
#pragma unroll 1
      for (int left = ptx::uniform(item.steps); left > 0; --left, ++step_) {
        if (given_.any()) given_.read(sequence, slab, step_);
        Scores ds = {};
        write_weights(number, sequence, slab, ds);
        multiply_weights(number, sequence, slab, left == 1, ds, dk, dv);
        slab = slab.row + kWarpgroupRows < queries ? Slab{slab.head, slab.row + kWarpgroupRows}
                                                   : Slab{slab.head + 1, 0};
      }
      store(item, dk, dv);
    });
    ptx::bulk_wait_group_read();
    dbias_.finish();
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
    gemm<kType, kConfig.head_dim>(
        products, Operand<kConfig.q_tile(), Over::columns>(feed_.q(step_)),
        Operand<kConfig.k_tile(), Over::columns>(feed_.k(number), seat_.key()), false);
    ptx::wgmma_commit();
    gemm<kType, kConfig.value_dim>(
        dp_products, Operand<kConfig.dout_tile(), Over::columns>(feed_.dout(step_)),
        Operand<kConfig.v_tile(), Over::columns>(feed_.v(number), seat_.key()), false);
    ptx::wgmma_commit();
    const Rules rules = scorer_.rules(sequence, slab.head, slab.row + seat_.row());
    const int keys = kChunk < kCount ? ptx::uniform(sequence.k_rows) - seat_.key() : kKeys;

    ptx::wgmma_wait<1>();
    Scores p = {};
    take(products, p);
    scorer_.apply(rules, sequence, feed_.bias(step_, seat_.group(), seat_.row()), p);
    WholeRows<kConfig> softmax(params_.scores, seat_, keys);
    softmax.weigh(p);

    // This passes at once, but keeps ptxas 13.0 from moving the wait for dP above the weights.
    feed_.wait_for_queries(step_);
    ptx::wgmma_wait<0>();
    take(dp_products, dp);
    rules.centre(dp, [](int) { return 0.0F; });  // Only dropout: the row term is not known yet.
    softmax.sum_dp(p, dp);

    ptx::bulk_wait_group_read();  // The last item's dK and dV have left the scratch tiles.
    __syncthreads();
    const RowTerms rows[2] = {softmax.terms(0, given_), softmax.terms(1, given_)};
    Seat<kConfig>::for_each_chunk(keys, [&](int first) {
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        const int i = first + j;
        p[i] *= rows[half_of(i)].factor;
        dp[i] = p[i] * (dp[i] - rows[half_of(i)].delta);
      }
      write_transposed<kWeights, 2 * kChunk>(
          ds_tile(), seat_.key() + 2 * first, seat_.row(),
          [&](int i) { return ptx::pack<kType>(dp[first + 2 * i], dp[first + 2 * i + 1]); });
    });
    u32 kept[Rules::kCount / 2];
    pack_fragment<kType>(p, kept);
    rules.drop(kept);
    write_transposed<kWeights, kKeys>(p_tile(), seat_.key(), seat_.row(),
                                      [&](int i) { return kept[i]; });
    ptx::fence_proxy_async();
    __syncthreads();
    feed_.replace_bias();
  }

  /// `Scores` may have more registers than a product, to make whole blocks of bits.
  static RAPT_INLINE void take(float (&finished)[kCount], Scores& values) {
    ptx::pin(finished);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = finished[i];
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
      start_product<kWarpgroupRows>(queries, [&](int block) {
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
    if (seat_.group() == 0) {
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
        gemm<kType, kConfig.keys()>(dq, weights, k, false);
        ptx::wgmma_commit();
      }
      start_sums();
      const RowSpan rows =
          RowSpan::of(afresh(params_.dq, step_), 2, sequence.batch, slab.head, sequence.q_start,
                      sequence.q_rows, slab.row + seat_.row(), {0, kConfig.head_dim});
      if constexpr (kGroups == 1) start_loads();
      dbias_.add(sequence, slab, step_, ds);
      ptx::wgmma_wait<1>();
      ptx::pin(dq);
      const u32 staging = base_ + kShared.staging + seat_.warp * kStoreStaging.bytes();
      store_fragment<kType>(rows, staging, dq, params_.scores.rule.scale);
      ptx::wgmma_wait<0>();
    } else {
      start_sums();
      start_loads();
      dbias_.add(sequence, slab, step_, ds);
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

  [[nodiscard]] RAPT_INLINE u32 p_tile() const { return base_ + kShared.scratch; }
  [[nodiscard]] RAPT_INLINE u32 ds_tile() const {
    return p_tile() + kConfig.scratch_tile().bytes();
  }

  const BackwardParams& params_;
  u32 base_ = ptx::dynamic_shared();
  Seat<kConfig> seat_;
  Feed<kConfig, BackwardParams, BackwardItem> feed_;
  Scorer<kTiling> scorer_;
  u32 step_ = 0;
  GivenRows<kConfig> given_{params_};
  BiasGradient<kConfig> dbias_{params_, seat_};
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kConfig.threads(), kConfig.blocks_per_sm)
    rapt_short_backward(const __grid_constant__ BackwardParams params) {
  Backward(params).run();
}

}  // namespace rapt::cuda::short_keys
