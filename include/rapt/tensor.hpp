#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

#include <rapt/error.hpp>

namespace rapt {

/// `float8_e4m3` is the 8-bit float without infinities, whose largest value is 448.
enum class DType : std::uint8_t { boolean, int32, int64, float16, bfloat16, float32, float8_e4m3 };

/// Bytes in one element.
constexpr int size_of(DType dtype) {
  constexpr std::array kBytes{1, 4, 8, 2, 2, 4, 1};
  return kBytes.at(static_cast<std::size_t>(dtype));
}

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };
  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  bool operator==(const Device&) const = default;
};

/// The sizes or the strides of a tensor, held inline.
class Extents {
 public:
  static constexpr int kMaxRank = 8;

  Extents() = default;
  Extents(std::initializer_list<std::int64_t> values)
      : Extents(std::span(values.begin(), values.size())) {}
  explicit Extents(std::span<const std::int64_t> values) {
    for (const std::int64_t value : values) push_back(value);
  }

  void push_back(std::int64_t value) {
    if (rank_ == kMaxRank) throw Error(Error::Kind::value, "a tensor may have at most 8 axes");
    values_[rank_++] = value;
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return values_.data() + rank_; }

  /// A negative axis counts from the end.
  std::int64_t operator[](int axis) const { return values_[axis < 0 ? axis + rank_ : axis]; }
  std::int64_t& operator[](int axis) { return values_[axis < 0 ? axis + rank_ : axis]; }
  bool operator==(const Extents& other) const { return std::ranges::equal(*this, other); }

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

/// A strided tensor that the caller owns. Rapt never writes through the view of an input.
struct View {
  void* data = nullptr;
  DType dtype = DType::float32;
  Extents shape{};
  Extents strides{};  ///< In elements. Left empty, the tensor is contiguous.
};

/// Raw memory that the caller owns, aligned to 16 bytes. It need not be initialised.
struct Buffer {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// Where and with what one call runs.
struct Context {
  void* stream = nullptr;  ///< A cudaStream_t. The CPU ignores it.
  Buffer workspace{};      ///< Scratch memory on the device, free again when the call has run.
  /// If given, bad lengths, offsets or pages on a GPU set this word in place of the device's own,
  /// and it is for the caller to read it. See <rapt/status.hpp>.
  std::int32_t* status = nullptr;
  int threads = 0;  ///< CPU threads. 0 leaves the choice to OpenMP.
};

}  // namespace rapt
