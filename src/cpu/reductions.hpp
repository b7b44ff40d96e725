// Schedules a backward pass on threads.
//
// A reduction is the key heads whose blocks add to the same float32 sums: a single one, or all that
// share the gradient of a bias. A thread normally takes whole reductions. One that would leave
// other threads idle is split, and its blocks run in parallel under hand_off.hpp. Both ways add in
// the same order, so they give the same bits.
#pragma once

#include <vector>

#include "cpu/batch.hpp"

namespace rapt::cpu {

struct KeyHead {
  const Sequence* sequence = nullptr;
  int kv_head = 0;
};

/// Consecutive entries of a list of key heads.
struct Reduction {
  i64 first = 0;
  i64 count = 0;
  const BiasSums* dbias = nullptr;
  double cost = 0;  ///< Set by `run_reductions`.
};

/// Unless `may_split` is set, each reduction stays on one thread.
void run_reductions(const BackwardCall& call, int threads, const std::vector<KeyHead>& heads,
                    std::vector<Reduction> reductions, bool may_split);

/// Runs all the tasks of a backward pass, and writes out the gradient of one bias or of both.
void run_with_bias_gradient(const Batch& batch, const BackwardCall& call);

}  // namespace rapt::cpu
