// Shares a backward pass among threads.
//
// The blocks that add to the same float32 sums form a chain: those of one key head, or of all the
// heads and sequences that share the gradient of a bias. A thread normally takes whole chains.
// Those that would leave other threads idle are shared out block by block instead (see baton.hpp).
// Both ways add in the same order, so they give the same bits.
#pragma once

#include <vector>

#include "cpu/tasks.hpp"

namespace rapt::cpu {

struct KeyHead {
  const Sequence* sequence = nullptr;
  int kv_head = 0;
};

/// Consecutive entries of a list of key heads.
struct Chain {
  i64 first = 0;
  i64 count = 0;
  const BiasSums* dbias = nullptr;
  double cost = 0;  ///< `run_chains` works it out.
};

/// Unless `may_share` is set, each chain stays on one thread.
void run_chains(const BackwardCall& call, int threads, const std::vector<KeyHead>& heads,
                std::vector<Chain> chains, bool may_share);

}  // namespace rapt::cpu
