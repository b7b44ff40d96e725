#include "cuda/launch/overlap.hpp"

#include <algorithm>

namespace rapt::cuda {
namespace {

using Mode = Access::Mode;

bool conflict(Mode earlier, Mode later) {
  if (earlier == Mode::ignored || later == Mode::ignored || later == Mode::after_wait) return false;
  return earlier != later || later == Mode::write;
}

}  // namespace

bool Overlap::allows(const Access& access, const Workspace& workspace) const {
  if (running_.empty()) return false;
  return std::ranges::none_of(access.uses(), [&](const Access::Use& later) {
    const void* const buffer = workspace.buffer_of(later.address);
    return std::ranges::any_of(running_, [&](const Access::Use& earlier) {
      return earlier.address == buffer && conflict(earlier.mode, later.mode);
    });
  });
}

void Overlap::add(const Access& access, bool concurrent, const Workspace& workspace) {
  // A kernel that has waited is the only one left running.
  if (!concurrent || !access.admits_overlap()) close();
  if (!access.admits_overlap()) return;
  running_.reserve(running_.size() + access.uses().size());
  for (const auto& [address, mode] : access.uses()) {
    running_.push_back({workspace.buffer_of(address), mode});
  }
}

}  // namespace rapt::cuda
