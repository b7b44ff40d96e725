// The one exchange that a row needs. Each thread condenses its share into a summary of at most
// four floats; `Team::merge` returns to all of them the summary of the whole row.
//
// Summaries are merged in a fixed tree: across a warp by shuffles, across a block through shared
// memory, and across a cluster by each block posting its own into every other's shared memory.
// Those posts count on an mbarrier, so nobody waits for a fence to drain loads and stores in
// flight.
//
// Rows alternate between two sets of slots. A slot of row n is rewritten for row n + 2, by a thread
// that has merged row n + 1, to which every reader of the slot contributed after reading it.
#pragma once

#include "cuda/kernels/ptx/barrier.cuh"
#include "cuda/kernels/ptx/cluster.cuh"
#include "cuda/kernels/rows/frame.cuh"

namespace rapt::cuda {

/// A `Summary` is a struct of floats. Default-constructed, it stands for no elements, and
/// `a.then(b)` stands for those of a and b. If a is empty, so is b.
template <class Summary>
class Team {
 public:
  RAPT_INLINE Team(const RowsParams& params, const Seat& seat) : params_(params), seat_(seat) {
    if constexpr (kCluster > 1) {
      if (threadIdx.x < 2) {
        ptx::mbarrier_init(barrier_of(threadIdx.x), 1);
        ptx::fence_mbarrier_init();
      }
      ptx::cluster_arrive_relaxed();
    }
  }

  /// Every thread of the group calls this once for each row. In the pass that only summarises,
  /// the result covers just the block's segment.
  RAPT_INLINE Summary merge(Summary own, const Frame& frame) {
    auto* stored = static_cast<ptx::Words*>(params_.summaries) + frame.row * params_.segments;
    if constexpr (kConfig.pass == RowPass::finish) {
      own = {};
      if (seat_.lane < params_.segments) own = summary_of(stored[seat_.lane]);
      for (int segment = seat_.lane + kLanes; segment < params_.segments; segment += kLanes) {
        own = own.then(summary_of(stored[segment]));
      }
    }
    Summary total = across_lanes<min(kLanes, ptx::kWarpThreads)>(own);
    if constexpr (kLanes > ptx::kWarpThreads) total = across_warps(total);
    if constexpr (kCluster > 1) total = across_blocks(total);
    if (kConfig.pass == RowPass::summarise && seat_.lane == 0) {
      stored[seat_.segment] = words_of(total);
    }
    ++round_;
    return total;
  }

 private:
  static constexpr int kSlotBytes = RowsConfig::kSummaryBytes;
  static constexpr int kFloats = sizeof(Summary) / 4;
  static_assert(sizeof(Summary) <= kSlotBytes);

  struct Fields {
    u32 word[kFloats];
  };
  // This also instantiates `Fields`, which the bit casts of NVRTC 12.8 fail to do.
  static_assert(sizeof(Fields) == sizeof(Summary));

  static RAPT_INLINE ptx::Words words_of(const Summary& summary) {
    const auto fields = __builtin_bit_cast(Fields, summary);
    ptx::Words words{};
#pragma unroll
    for (int f = 0; f < kFloats; ++f) words.word[f] = fields.word[f];
    return words;
  }

  template <class Change>
  static RAPT_INLINE Summary summary_of(const ptx::Words& words, Change change) {
    Fields fields;
#pragma unroll
    for (int f = 0; f < kFloats; ++f) fields.word[f] = change(words.word[f]);
    return __builtin_bit_cast(Summary, fields);
  }

  static RAPT_INLINE Summary summary_of(const ptx::Words& words) {
    return summary_of(words, [](u32 word) { return word; });
  }

  /// Merges within each run of `kRun` lanes. All take the first lane's result, and so agree.
  template <int kRun>
  static RAPT_INLINE Summary across_lanes(Summary summary) {
    if constexpr (kRun == 1) return summary;
#pragma unroll
    for (int step = 1; step < kRun; step *= 2) {
      summary = summary.then(
          summary_of(words_of(summary), [&](u32 word) { return ptx::shfl_xor(word, step); }));
    }
    const int leader = ptx::lane() & -kRun;
    return summary_of(words_of(summary), [&](u32 word) { return ptx::shfl(word, leader); });
  }

  template <int kCount, int kRun = 1>
  static RAPT_INLINE Summary across_slots(u32 slots) {
    if constexpr (kRun < kCount) {
      return across_slots<kCount, 2 * kRun>(slots);
    } else {
      const int slot = ptx::lane() % kRun;
      return across_lanes<kRun>(
          slot < kCount ? summary_of(ptx::ld_shared_v4(slots + slot * kSlotBytes)) : Summary{});
    }
  }

  RAPT_INLINE Summary across_warps(const Summary& of_warp) const {
    const u32 slots = ptx::dynamic_shared() + round_ % 2 * RowsConfig::kMaxWarps * kSlotBytes;
    if (ptx::lane() == 0) {
      ptx::st_shared_v4(slots + threadIdx.x / ptx::kWarpThreads * kSlotBytes, words_of(of_warp));
    }
    __syncthreads();
    return across_slots<kLanes / ptx::kWarpThreads>(slots);
  }

  /// No block ends before it has had every post, so none is sent to a block that has gone.
  RAPT_INLINE Summary across_blocks(const Summary& of_block) const {
    const u32 slots = ptx::dynamic_shared() + RowsConfig::kBlockSummariesAt +
                      round_ % 2 * RowsConfig::kMaxCluster * kSlotBytes;
    const u32 barrier = barrier_of(round_ % 2);
    if (round_ == 0) ptx::cluster_wait();
    if (seat_.lane == 0) ptx::mbarrier_arrive_expect_tx(barrier, kCluster * kSlotBytes);
    if (seat_.lane < kCluster) {
      ptx::st_async(ptx::mapa(slots + seat_.segment * kSlotBytes, seat_.lane), words_of(of_block),
                    ptx::mapa(barrier, seat_.lane));
    }
    ptx::mbarrier_wait(barrier, round_ / 2 % 2);
    return across_slots<kCluster>(slots);
  }

  static RAPT_INLINE u32 barrier_of(u32 set) {
    return ptx::dynamic_shared() + RowsConfig::kBarriersAt + set * ptx::kBarrierBytes;
  }

  const RowsParams& params_;
  const Seat& seat_;
  u32 round_ = 0;
};

/// The summary that is just a sum.
struct Sum {
  float value = 0;

  [[nodiscard]] RAPT_INLINE Sum then(const Sum& other) const { return {value + other.value}; }
};

}  // namespace rapt::cuda
