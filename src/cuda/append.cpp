// Appending to a cache on a GPU.

#include <algorithm>

#include "core/cache.hpp"
#include "cuda/attention/call.hpp"
#include "cuda/kernels/passes/cache_config.hpp"

namespace rapt::cuda {
namespace {

/// The tokens of the longest sequence, if each of the others has one.
int longest(const SideLayout& side, int sequences) {
  return side.offsets.present ? side.rows - sequences + 1 : side.rows;
}

}  // namespace

void append_kv(const Append& append, int device, const Context& context) {
  // Enough for one long sequence among short ones to use the GPU, and few enough to be cheap when
  // most of them find nothing to do.
  constexpr int kMostBlocks = 8192;
  const int tokens =
      std::max(longest(append.keys, append.sequences), longest(append.queries, append.sequences));
  const int blocks = std::max(std::min(tokens, kMostBlocks / append.sequences), 1);
  const AppendConfig config{.type = append.k.from.type,
                            .cache_type = append.k.to.type,
                            .width = static_cast<u16>(append.width)};
  Call(device, context)
      .launch(config, AppendParams{append, blocks, context.status}, i64{blocks} * append.sequences);
}

}  // namespace rapt::cuda
