#include "core/backend.hpp"

namespace rapt::cpu {

std::unique_ptr<Backend> plan_attention(const Problem& /*problem*/) {
  throw Error(Error::Kind::unsupported, "attention has no CPU kernels yet");
}

void pack_mask(const Strided& /*mask*/, const MaskBits& /*bits*/, const Context& /*context*/) {
  throw Error(Error::Kind::unsupported, "pack_mask has no CPU kernel yet");
}

}  // namespace rapt::cpu
