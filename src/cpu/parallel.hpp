// Sharing work among threads.
#pragma once

#include <vector>

#include <rapt/tensor.hpp>

#include "rules/basics.hpp"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace rapt::cpu {

/// The threads for about `operations` multiply-adds: one, or all that the caller allows. Any other
/// number would make OpenMP end threads that PyTorch then starts again.
inline int thread_count([[maybe_unused]] const Context& context,
                        [[maybe_unused]] double operations) {
#ifdef _OPENMP
  constexpr double kWorthWaking = 2e5;
  if (operations >= kWorthWaking) {
    return context.threads > 0 ? context.threads : omp_get_max_threads();
  }
#endif
  return 1;
}

/// Calls `body(index, thread)` for each index below `count`, handing them out in order as threads
/// fall free. `body` must not throw.
template <class Body>
void parallel_for(i64 count, [[maybe_unused]] int threads, Body body) {
#ifdef _OPENMP
  if (threads > 1 && count > 1) {
#pragma omp parallel for schedule(monotonic : dynamic) num_threads(threads)
    for (i64 index = 0; index < count; ++index) body(index, omp_get_thread_num());
    return;
  }
#endif
  for (i64 index = 0; index < count; ++index) body(index, 0);
}

/// Consecutive tasks for one thread.
struct Run {
  i64 first = 0;
  i64 count = 0;
};

/// Groups tasks into runs for `parallel_for`. A long run lets a thread prefetch, and short ones at
/// the end let the threads finish together.
template <class Tasks, class Cost>
std::vector<Run> runs_of(const Tasks& tasks, int threads, Cost cost) {
  const double parts = threads == 1 ? 1 : 4.0 * threads;
  double left = 0;
  for (const auto& task : tasks) left += cost(task);
  std::vector<Run> runs;
  double room = 0;
  for (i64 index = 0; index < std::ssize(tasks); ++index) {
    const double own = cost(tasks[index]);
    if (index == 0 || own > room) {
      runs.push_back({index, 0});
      room = left / parts;
    }
    ++runs.back().count;
    room -= own;
    left -= own;
  }
  return runs;
}

}  // namespace rapt::cpu
