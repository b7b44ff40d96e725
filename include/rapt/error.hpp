#pragma once

#include <stdexcept>
#include <string>

#define RAPT_API __attribute__((visibility("default")))

namespace rapt {

/// The one exception type that Rapt throws, apart from `std::bad_alloc`. The message names the
/// argument at fault.
class RAPT_API Error : public std::runtime_error {
 public:
  enum class Kind {
    value,        ///< An argument has a wrong shape, size or value.
    type,         ///< An argument has a wrong element type.
    unsupported,  ///< The arguments are valid, but this device or build cannot run them.
    runtime,      ///< The driver or the kernel compiler failed.
    /// Lengths, offsets or pages hold bad values. On a GPU they were those of an earlier call.
    lengths,
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  [[nodiscard]] Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

}  // namespace rapt
