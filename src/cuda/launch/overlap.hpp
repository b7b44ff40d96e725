// Decides which launches of a call run concurrently, from the buffers that they declare.
//
// A kernel normally waits for its predecessor before it touches memory. One whose configuration has
// `kCanOverlap` skips that wait if its parameters say `concurrent`, and only `Call::launch` sets
// that flag: when the launch before it admits overlap, and no launch that may still be running
// conflicts with it. kernels/ptx/griddepcontrol.cuh has the kernels' side of the protocol.
#pragma once

#include <vector>

#include "cuda/launch/access.hpp"
#include "cuda/launch/workspace.hpp"

namespace rapt::cuda {

class Overlap {
 public:
  /// Whether a launch with this access may start while the earlier ones run.
  [[nodiscard]] bool allows(const Access& access, const Workspace& workspace) const;

  /// Notes a launch.
  void add(const Access& access, bool concurrent, const Workspace& workspace);

  /// The next launch has to wait.
  void close() { running_.clear(); }

 private:
  /// Of the launches that may still run when the next one starts. Empty if it has to wait for them.
  std::vector<Access::Use> running_;
};

}  // namespace rapt::cuda
