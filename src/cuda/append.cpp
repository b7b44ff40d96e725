// Appending to a cache on a GPU.

#include "core/backend.hpp"
#include "cuda/kernels/passes/cache_config.hpp"
#include "cuda/launch/call.hpp"
#include "cuda/runtime/limits.hpp"

namespace rapt::cuda {

void append_kv(const Append& append, int device, const Context& context) {
  const auto config = [&](int width) {
    return AppendConfig{append.k.from.type, append.k.to.type, static_cast<u16>(width),
                        append.by_token() ? 1U : 0U};
  };
  if (named_gpu_at(device) != nullptr) {
    // The width follows from addresses and strides, which will differ on the GPU itself.
    for (const int width : {1, Append::kWide}) load_kernel(device, spec_of(config(width)));
    return;
  }
  // The tokens of the longest sequence, if each of the others has one.
  const auto longest = [&](const SideLayout& side) {
    return side.offsets.present ? side.rows - append.sequences + 1 : side.rows;
  };
  // Enough CTAs for one long sequence among short ones to fill the GPU, and few enough to be cheap
  // when most of them find nothing to do.
  constexpr int kMaxBlocks = 8192;
  const int tokens = max(longest(append.keys), longest(append.queries));
  const int blocks = max(min(tokens, kMaxBlocks / append.sequences), 1);
  Call call(device, context);
  call.launch(config(append.width), AppendParams{append, blocks, call.status()},
              i64{blocks} * append.sequences);
}

}  // namespace rapt::cuda
