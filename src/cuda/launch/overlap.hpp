// Decides which launches of a call run concurrently, from the buffers that they declare.
//
// A kernel normally waits for its predecessor before it touches memory. One whose configuration has
// `kCanOverlap` skips that wait if its parameters say `concurrent`, and only `Call::launch` sets
// that flag: when the launch before it admits overlap, and no launch that may still be running
// conflicts with it. kernels/ptx/griddepcontrol.cuh has the kernels' side of the protocol.
#pragma once

#include <algorithm>
#include <vector>

#include "cuda/launch/access.hpp"

namespace rapt::cuda {

class Overlap {
 public:
  /// Whether a launch with this access may start while the earlier ones run.
  [[nodiscard]] bool allows(const Access& access) const {
    return !running_.empty() &&
           std::ranges::find_first_of(running_, access.uses(), conflict) == running_.end();
  }

  void add(const Access& access, bool concurrent) {
    // A kernel that has waited is the only one left running.
    if (!concurrent || !access.admits_overlap()) close();
    if (!access.admits_overlap()) return;
    running_.insert(running_.end(), access.uses().begin(), access.uses().end());
  }

  /// The next launch has to wait.
  void close() { running_.clear(); }

 private:
  static bool conflict(const Access::Use& earlier, const Access::Use& later) {
    using enum Access::Mode;
    if (earlier.mode == ignored || later.mode == ignored || later.mode == after_wait) return false;
    return earlier.address == later.address && (earlier.mode != later.mode || later.mode == write);
  }

  /// Of the launches that may still run when the next one starts. Empty if it has to wait for them.
  std::vector<Access::Use> running_;
};

}  // namespace rapt::cuda
