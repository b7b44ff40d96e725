#pragma once

#include <cstdint>

namespace rapt::cuda {

/// Makes a context of one GPU current on this thread while it lives.
class CurrentContext {
 public:
  enum class Choice : std::uint8_t {
    /// The one that is current if it belongs to that GPU, and otherwise the primary one. Each
    /// context, green ones included, has its own null stream, so work has to stay in the caller's.
    callers,
    primary,
  };

  CurrentContext(int device, Choice choice);
  ~CurrentContext();
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;

 private:
  bool pushed_ = false;
};

}  // namespace rapt::cuda
