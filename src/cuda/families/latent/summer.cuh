// One of the two warpgroups that sum half of the columns of O = P V, and write them.
#pragma once

#include "cuda/families/latent/shared.cuh"
#include "cuda/kernels/tiles/split_result.cuh"

namespace rapt::cuda::hopper::latent {

class Summer {
 public:
  /// `warp` counts over both warpgroups.
  RAPT_INLINE Summer(const LatentParams& params, int warp)
      : params_(params), warp_(warp), v_pipeline_(shared_.v_pipeline(half())) {}

  RAPT_INLINE void run() {
    for_each_work<Work>(shared_.work_pipeline, [&](const Work& work) {
      if constexpr (kSharesRows && kConfig.q_in_registers) ++key_stages_;
      Output out = {};
      Stage values{};
      bool is_last = false;
#pragma unroll 1
      while (!is_last) {
        const Stage stage = next_from_scorer();
        const float2 factors = shared_.own_factors(stage);
        is_last = ptx::any(stage.message<int>() != 0);
        if (ptx::any((factors.x != 1) | (factors.y != 1))) {
#pragma unroll
          for (int i = 0; i < kHalf / 2; ++i) out[i] *= half_of(i) == 0 ? factors.x : factors.y;
        }
        values = next_values();
        ptx::fence_proxy_async();  // For P, and V from cp.async. The scorer has no time for it.
        add_product(out, shared_.probabilities(stage), tile_of(values));
        values.release(!is_last);
        stage.release();
      }
      epilogue(work, out, values);
    });
  }

 private:
  using Output = float[kHalf / 2];
  static constexpr int kFirstBarrier = 1;

  [[nodiscard]] RAPT_INLINE int half() const { return warp_ / 4; }

  RAPT_INLINE Stage next_from_scorer() {
    const Stage stage = shared_.probability_pipeline.next();
    shared_.signal(stage, half()).wait_until_full();
    return stage;
  }

  /// If they are keys, the scorer has waited for them.
  RAPT_INLINE Stage next_values() {
    if constexpr (kSharesRows) {
      key_stages_ += 2;
      return shared_.k_pipeline.nth(key_stages_ - 2 + half());
    }
    return v_pipeline_.next_full();
  }

  [[nodiscard]] RAPT_INLINE u32 tile_of(const Stage& values) const {
    return kSharesRows ? shared_.k(values) : shared_.v(values, half());
  }

  /// In two pieces of columns, since ptxas refuses a wgmma of over 128 registers among 512 threads.
  template <int kFirst = min(kHalf, 128)>
  RAPT_INLINE void add_product(Output& out, u32 probabilities, u32 values) const {
    const Operand<kProbabilityTile, Over::columns> a(probabilities);
    ptx::pin(out);
    ptx::wgmma_fence();
    gemm<kType, kKeys>(columns_of<0, kFirst>(out), a, Operand<kHalfTile, Over::rows>(values), true);
    if constexpr (kHalf > kFirst) {
      gemm<kType, kKeys>(columns_of<kFirst, kHalf - kFirst>(out), a,
                         Operand<kHalfTile, Over::rows>(values, 0, kFirst), true);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(out);
  }

  /// The last stage of values is the buffer that coalesces the stores.
  RAPT_INLINE void epilogue(const Work& work, Output& out, const Stage& values) {
    const Stage stage = next_from_scorer();
    const Totals totals = shared_.own_totals(stage);
    stage.release();
    ptx::bar_sync(kFirstBarrier + half(), ptx::kWarpgroupThreads);
    const Range columns = tile_range(half(), kHalf).intersect({0, kConfig.value_dim});
    RowTargets targets = work.targets[warp_ % 4];
    targets.sink = totals.sink;
    if (ptx::any(work.split >= 0)) {
      SplitResult(params_.last_wave, kConfig.value_dim, work.split * 4 + warp_ % 4)
          .write(targets, out, totals, columns);
    } else {
      targets.out += columns.begin * bytes_of(kType);
      targets.residual += columns.begin;
      const RowWriter<kType, i64> writer(params_.by_row, targets, columns.size(), totals,
                                         half() == 0, params_.by_row.stats.row);
      // A narrow piece goes first, which frees the registers that whole lines need.
      constexpr int kRest = kHalf - 32;
      const u32 staging = tile_of(values) + warp_ % 4 * kStoreStaging.bytes();
      writer.write(columns_of<kRest, kHalf - kRest>(out), staging, kRest);
      writer.write(columns_of<0, kRest>(out), staging);
    }
    ptx::fence_proxy_async();  // TMA may write here next.
    values.release();
  }

  const LatentParams& params_;
  int warp_;
  Shared shared_;
  Shared::ValuePipeline v_pipeline_;
  u32 key_stages_ = 0;  ///< How many have been used.
};

}  // namespace rapt::cuda::hopper::latent
