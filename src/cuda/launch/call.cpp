#include "cuda/launch/call.hpp"

#include <bit>
#include <cstdint>

#include "cuda/runtime/status.hpp"

namespace rapt::cuda {
namespace {

/// Where a dry run takes its workspace to be. No tensor can have such an address.
constexpr std::uintptr_t kNowhere = std::uintptr_t{1} << 62;

}  // namespace

Call::Call() : workspace_(std::bit_cast<void*>(kNowhere)) {}

Call::Call(int device, const Context& context)
    : device_(device),
      queue_(std::in_place, device, context.stream),
      status_(status_word(device)),
      workspace_(context.workspace.data) {
  throw_if_set(status_, device);
  if (context.status != nullptr) status_ = context.status;
}

void Call::give_back(Workspace::Mark mark) {
  workspace_.give_back(mark);
  overlap_.close();
}

void Call::clear(void* data, std::size_t bytes) {
  if (bytes == 0) return;
  overlap_.close();
  if (queue_) queue_->clear(data, bytes);
}

void Call::note(const KernelSpec& spec, i64 blocks, const Access& access, bool concurrent) {
  overlap_.add(access, concurrent, workspace_);
  Trace* const trace = Trace::current();
  if (trace == nullptr) return;
  Trace::Launch& launch = trace->launches.emplace_back(OwnedSpec(spec), blocks, concurrent);
  for (const auto& [address, mode] : access.uses()) {
    launch.uses.push_back({workspace_.buffer_of(address), mode});
  }
}

}  // namespace rapt::cuda
