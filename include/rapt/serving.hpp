// What a server needs besides attention and <rapt/cache.hpp>.
#pragma once

#include <limits>

#include <rapt/attention.hpp>
#include <rapt/score.hpp>

namespace rapt {

/// Compiles the kernels of a server's steps, given the shapes of its largest one.
///
/// The steps have these types, heads and options, and any number of sequences, queries and keys (or
/// pages in the table) up to those of `inputs`, whose data may be null. There is no mask or bias,
/// and no training. The device may be a named GPU. For the CPU it only checks the arguments.
RAPT_API void warm_serving(const AttentionInputs& inputs, const AttentionOptions& options);

namespace mod {

/// A mask over just the new tokens, as a tree of speculative tokens needs.
///
/// `tree` and `cached` are places in `AttentionInputs::score_tensors`. The first is boolean
/// (B, size, size), and says whether new token i sees new token j. The second is (B), and counts
/// the keys before the new ones. It hides none of those, and leaves tokens from `size` on alone.
inline Value tree_mask(const Value& score, int tree, int cached, int size) {
  const Value token = key() - load(cached, {sequence()});
  const Value masked = where(load(tree, {sequence(), query(), token}), score,
                             -std::numeric_limits<double>::infinity());
  return where((token >= 0) & (token < size) & (query() < size), masked, score);
}

}  // namespace mod
}  // namespace rapt
