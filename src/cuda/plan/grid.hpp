// How many CTAs of a kernel a device runs at once, and the kernel's line in `explain`.
#pragma once

#include <ostream>
#include <string>

#include <rapt/error.hpp>

#include "cuda/plan/work.hpp"

namespace rapt::cuda {

/// A kernel with warp-specialised `groups` is persistent. Any other has a CTA for each work tile,
/// and is assumed to use 255 registers in each thread.
template <class Config>
Grid grid_of(const Config& config, const DeviceLimits& limits) {
  if (config.shared_bytes() > limits.shared_bytes) {
    throw Error(Error::Kind::unsupported,
                "attention: this problem needs " + std::to_string(config.shared_bytes()) +
                    " bytes of shared memory for each block, and the GPU has " +
                    std::to_string(limits.shared_bytes));
  }
  if constexpr (requires { config.groups; }) {
    return {limits.multiprocessors * config.groups.blocks_per_sm(), true};
  } else {
    const int fit = limits.shared_bytes / config.shared_bytes();
    return {limits.multiprocessors * clamp(fit, 1, 256 / config.threads()), false};
  }
}

template <class Config>
void describe_kernel(std::ostream& text, const char* name, const Config& config, i64 blocks) {
  text << "\n"
       << name << ": tiles of " << config.queries() << " queries x " << config.keys() << " keys, "
       << blocks << " block(s) of " << config.threads() << " threads and "
       << config.shared_bytes() / 1024 << " KB";
}

}  // namespace rapt::cuda
