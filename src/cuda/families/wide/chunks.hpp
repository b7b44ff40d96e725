// The plan and launches of the backward pass that stores P and dS.
//
// With wide heads a score costs thousands of FLOPs, so writing and reading it costs less than
// computing it again for each gradient. The scores go through a workspace of bounded size, a chunk
// at a time. The host cuts the chunks, so it has to know the lengths.
#pragma once

#include <functional>

#include "cuda/attention/tiled_backward.hpp"
#include "cuda/families/portable/config.hpp"
#include "cuda/families/wide/chunk_config.hpp"

namespace rapt::cuda::wide {

/// The largest chunk of a problem. It does not depend on the queries' offset.
struct Chunks {
  static constexpr int kMostSlots = 4096;  ///< Of 64 KB each.
  /// A longer sum for dQ would take more than an SM's share of a chunk.
  static constexpr int kMostWidth = 64;

  Chunks(const Problem& problem, const hopper::ChunkGemmsConfig& gemms, int multiprocessors,
         int most_slots = kMostSlots, int most_width = kMostWidth);

  /// Visits the chunks in the order of their launches, for sequences of this shape.
  void for_each(const Sequence& shape,
                const std::function<void(const hopper::Chunk&)>& visit) const;

  [[nodiscard]] i64 dq_accumulators() const;
  [[nodiscard]] i64 dkv_accumulators() const;

  hopper::Chunk largest;
  int all_units;
  int all_strips;
  int all_keys;
  bool cuts_keys = false;  ///< Whether a strip can have scores in several chunks.
};

class ChunkedBackward {
 public:
  explicit ChunkedBackward(const Request& request);

  void launch(const BackwardCall& backward) const;
  void describe(std::ostream& text, const Problem& problem) const;

 private:
  void launch_chunks(const BackwardCall& backward, const GradientSums& sums, int* counter) const;

  /// Has the first kernel, and all the launches around the two.
  TiledBackward<hopper::ChunkScoresConfig, portable::BiasGradientConfig> pass_;
  hopper::ChunkGemmsConfig gemms_;
  Chunks chunks_;
  int blocks_;
};

}  // namespace rapt::cuda::wide
