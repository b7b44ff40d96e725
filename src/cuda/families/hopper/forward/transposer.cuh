// The producer warps that transpose V, since fp8 wgmma takes only K-major operands.
//
// They also permute the keys. A lane holds the scores of keys 2q, 2q + 1, 2q + 8 and 2q + 9 of
// every 16, and passes them to P V as its keys 4q to 4q + 3. A transposing ldmatrix, which moves
// pairs of fp8 columns, delivers just those keys to that lane, so neither P nor V needs a shuffle.
#pragma once

#include "cuda/families/hopper/forward/shared.cuh"

namespace rapt::cuda::hopper {

inline constexpr int kTransposerWarps = kFp8 ? 2 : 0;

/// `warp` counts from the first transposer.
RAPT_INLINE void transpose_values(int warp) {
  if (!kFp8) return;
  constexpr int kWarpKeys = round_up(kKeys / 2, 32);
  static_assert(!kFp8 || 2 * kWarpKeys == kKeys);
  // A lane gets two columns. Half the lanes store the odd one first, which avoids bank conflicts.
  const int lane = ptx::lane();
  const u32 first_bytes = lane < 16 ? 0x6420 : 0x7531;
  const int column = lane % 8 * 2 + (lane / 4 + lane / 8) % 2;
  const u32 from = kVTile.offset(warp * kWarpKeys + lane, 0);
  const u32 to = kVOperand.offset(column, warp * kWarpKeys + lane / 16 * 16);

  Shared shared;
  constexpr int kColumns = kVOperand.rows - 8;
  constexpr u32 kFourOnes = 0x38383838;  // For the eight rows of ones that follow V^T.
  if (const int piece = warp * ptx::kWarpThreads + lane; piece < 8 * kKeys / 16) {
    for (int index = 0; index < kConfig.kv_stages; ++index) {
      ptx::st_shared_v4(shared.v(shared.v_pipeline.at(index)) + kColumns * kKeys + 16 * piece,
                        {{kFourOnes, kFourOnes, kFourOnes, kFourOnes}});
    }
  }
  __syncwarp();

  // A block, which one ldmatrix moves, is 32 keys by 16 columns.
  constexpr int kBlocks = kWarpKeys / 32 * kColumns / 16;
  const auto key_of = [](int block) { return block % (kWarpKeys / 32) * 32; };
  const auto column_of = [](int block) { return block / (kWarpKeys / 32) * 16; };
  shared.for_each_work_tile([&](const WorkDescriptor& work_tile) {
#pragma unroll 1
    for (int left = ptx::uniform(work_tile.iterations.size()); left > 0; --left) {
      const Stage raw = shared.raw_pipeline.next_full();
      const Stage stage = shared.v_pipeline.next_empty();
      const auto load = [&](int block) {
        return ptx::ldmatrix<true>(shared.raw_v(raw) +
                                   kVTile.moved(from, key_of(block), column_of(block)));
      };
      ptx::Words next = load(0);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const ptx::Words pairs = next;
        if (block + 1 < kBlocks) next = load(block + 1);
        ptx::Words fours;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          fours.word[i] = ptx::prmt(pairs.word[i / 2 * 2], pairs.word[i / 2 * 2 + 1],
                                    first_bytes ^ (i % 2 * 0x1111));
        }
        ptx::stmatrix(shared.v(stage) + kVOperand.moved(to, column_of(block), key_of(block)),
                      fours);
      }
      ptx::fence_proxy_async();
      stage.publish();
      raw.release();
    }
  });
}

}  // namespace rapt::cuda::hopper
