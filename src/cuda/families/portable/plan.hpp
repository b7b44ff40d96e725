// The portable kernels that other families use too.
#pragma once

#include "cuda/attention/tiled_forward.hpp"
#include "cuda/families/portable/config.hpp"

namespace rapt::cuda::portable {

struct Tiles {
  int warps;
  int queries;
  int keys;
};

/// For `Offer::title`. Says why no kernel of Hopper's has the problem.
std::function<std::string()> title_for(const Request& request);

Tiling tiling(const Problem& problem, int terms, int largest_chunk, Tiles tiles);

TiledForward<ForwardConfig> forward_pass(const Request& request);

BiasGradientConfig bias_gradient_config(const Problem& problem, int terms);

}  // namespace rapt::cuda::portable
