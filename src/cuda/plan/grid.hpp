// How many blocks of a kernel a device runs at once, and the same in words.
#pragma once

#include <concepts>
#include <ostream>
#include <string>
#include <variant>

#include <rapt/error.hpp>

#include "cuda/families/portable/plan.hpp"
#include "cuda/plan/work.hpp"

namespace rapt::cuda {

template <class Config>
constexpr bool kIsPortable = std::derived_from<Config, portable::Tiling>;

template <class Config>
Grid grid_of(const Config& config, const DeviceLimits& limits) {
  if (config.shared_bytes() > limits.shared_bytes) {
    throw Error(Error::Kind::unsupported,
                "attention: this problem needs " + std::to_string(config.shared_bytes()) +
                    " bytes of shared memory for each block, and the GPU has " +
                    std::to_string(limits.shared_bytes));
  }
  if constexpr (kIsPortable<Config>) {
    return {limits.multiprocessors * portable::blocks_per_sm(config, limits), false};
  } else {
    return {limits.multiprocessors * config.groups.blocks_per_sm(), true};
  }
}

template <class Kernel>
void describe_kernel(std::ostream& text, const char* name, const Kernel& kernel, int blocks) {
  std::visit(
      [&](const auto& config) {
        text << "\n"
             << name << ": tiles of " << config.queries() << " queries x " << config.keys()
             << " keys, " << blocks << " block(s) of " << config.threads() << " threads and "
             << config.shared_bytes() / 1024 << " KB";
      },
      kernel);
}

}  // namespace rapt::cuda
