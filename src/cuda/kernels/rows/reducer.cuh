// The all-reduce across the threads of a row. Each thread reduces its own elements to a partial
// result of at most four floats, and every thread gets back the result for the whole row.
//
// The tree is fixed: shuffles within a warp, shared memory and __syncthreads within a CTA, and
// distributed shared memory within a cluster, where each CTA writes its partial to all with
// st.async. Those stores complete on an mbarrier, so no fence has to drain the accesses in flight.
//
// Shared memory is double-buffered. Reduction n + 2 overwrites the partials of reduction n only
// after n + 1 has completed, and every thread joins n + 1 after it has read those partials.
#pragma once

#include "cuda/kernels/ptx/barrier.cuh"
#include "cuda/kernels/rows/slice.cuh"

namespace rapt::cuda {

/// A `Partial` is a struct of floats. Default-constructed, it stands for no elements, and
/// `a.combine(b)` stands for those of a and b. If a is empty, so is b.
template <class Partial>
class RowReducer {
 public:
  RAPT_INLINE RowReducer(const RowsParams& params, const ThreadCoord& coord)
      : params_(params), coord_(coord) {
    if constexpr (kCluster > 1) {
      if (threadIdx.x < 2) {
        ptx::mbarrier_init(barrier_of(threadIdx.x), 1);
        ptx::fence_mbarrier_init();
      }
      ptx::cluster_arrive_relaxed();
    }
  }

  /// All threads of the group must call it. In `RowPass::reduce` it covers just the CTA's segment.
  RAPT_INLINE Partial all_reduce(Partial own, const RowSlice& slice) {
    auto* stored = static_cast<ptx::Words*>(params_.partials) + slice.row * params_.segments;
    if constexpr (kConfig.pass == RowPass::apply) {
      own = {};
      if (coord_.thread < params_.segments) own = partial_of(stored[coord_.thread]);
      for (int segment = coord_.thread + kRowThreads; segment < params_.segments;
           segment += kRowThreads) {
        own = own.combine(partial_of(stored[segment]));
      }
    }
    Partial total = across_lanes<min(kRowThreads, ptx::kWarpThreads)>(own);
    if constexpr (kRowThreads > ptx::kWarpThreads) total = across_warps(total);
    if constexpr (kCluster > 1) total = across_ctas(total);
    if (kConfig.pass == RowPass::reduce && coord_.thread == 0) {
      stored[coord_.segment] = words_of(total);
    }
    ++count_;
    return total;
  }

 private:
  static constexpr int kBytes = RowsConfig::kPartialBytes;
  static constexpr int kFloats = sizeof(Partial) / 4;
  static_assert(sizeof(Partial) <= kBytes);

  struct Fields {
    u32 word[kFloats];
  };
  // This also instantiates `Fields`, which the bit casts of NVRTC 12.8 fail to do.
  static_assert(sizeof(Fields) == sizeof(Partial));

  static RAPT_INLINE ptx::Words words_of(const Partial& partial) {
    const auto fields = __builtin_bit_cast(Fields, partial);
    ptx::Words words{};
#pragma unroll
    for (int f = 0; f < kFloats; ++f) words.word[f] = fields.word[f];
    return words;
  }

  template <class Change>
  static RAPT_INLINE Partial partial_of(const ptx::Words& words, Change change) {
    Fields fields;
#pragma unroll
    for (int f = 0; f < kFloats; ++f) fields.word[f] = change(words.word[f]);
    return __builtin_bit_cast(Partial, fields);
  }

  static RAPT_INLINE Partial partial_of(const ptx::Words& words) {
    return partial_of(words, [](u32 word) { return word; });
  }

  /// Reduces each run of `kRun` lanes. All take the first lane's result, so their bits agree.
  template <int kRun>
  static RAPT_INLINE Partial across_lanes(Partial partial) {
    if constexpr (kRun == 1) return partial;
#pragma unroll
    for (int distance = 1; distance < kRun; distance *= 2) {
      partial = partial.combine(
          partial_of(words_of(partial), [&](u32 word) { return ptx::shfl_xor(word, distance); }));
    }
    const int leader = ptx::lane() & -kRun;
    return partial_of(words_of(partial), [&](u32 word) { return ptx::shfl(word, leader); });
  }

  /// Reduces `kCount` partials in shared memory. `kRun` grows to the next power of two.
  template <int kCount, int kRun = 1>
  static RAPT_INLINE Partial across_buffer(u32 buffer) {
    if constexpr (kRun < kCount) {
      return across_buffer<kCount, 2 * kRun>(buffer);
    } else {
      const int index = ptx::lane() % kRun;
      return across_lanes<kRun>(
          index < kCount ? partial_of(ptx::ld_shared_v4(buffer + index * kBytes)) : Partial{});
    }
  }

  RAPT_INLINE Partial across_warps(const Partial& of_warp) const {
    const u32 buffer = ptx::dynamic_shared() + count_ % 2 * RowsConfig::kMaxWarps * kBytes;
    if (ptx::lane() == 0) {
      ptx::st_shared_v4(buffer + threadIdx.x / ptx::kWarpThreads * kBytes, words_of(of_warp));
    }
    __syncthreads();
    return across_buffer<kRowThreads / ptx::kWarpThreads>(buffer);
  }

  /// No CTA exits before it has received every partial, so none is sent to a CTA that has gone.
  RAPT_INLINE Partial across_ctas(const Partial& of_cta) const {
    const u32 buffer = ptx::dynamic_shared() + RowsConfig::kClusterPartialsAt +
                       count_ % 2 * RowsConfig::kMaxCluster * kBytes;
    const u32 barrier = barrier_of(count_ % 2);
    if (count_ == 0) ptx::cluster_wait();
    if (coord_.thread == 0) ptx::mbarrier_arrive_expect_tx(barrier, kCluster * kBytes);
    if (coord_.thread < kCluster) {
      ptx::st_async(ptx::mapa(buffer + coord_.segment * kBytes, coord_.thread), words_of(of_cta),
                    ptx::mapa(barrier, coord_.thread));
    }
    ptx::mbarrier_wait(barrier, count_ / 2 % 2);
    return across_buffer<kCluster>(buffer);
  }

  static RAPT_INLINE u32 barrier_of(u32 parity) {
    return ptx::dynamic_shared() + RowsConfig::kBarriersAt + parity * ptx::kBarrierBytes;
  }

  const RowsParams& params_;
  const ThreadCoord& coord_;
  u32 count_ = 0;
};

}  // namespace rapt::cuda
