#include "core/cache.hpp"

namespace rapt::cuda {

void append_kv(const Append& /*append*/, int /*device*/, const Context& /*context*/) {
  throw Error(Error::Kind::unsupported, "append_kv does not run on a GPU yet");
}

}  // namespace rapt::cuda
