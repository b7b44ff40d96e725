// One random problem in the making: its choices, its tensors and the calls on them.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <initializer_list>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include <rapt/attention.hpp>

#include "random_calls.hpp"

namespace random_calls {

using Count = std::int64_t;

/// The value of an element, from its index in row-major order. Only the CPU's tensors are filled.
using Values = std::function<double(Count)>;

class Draw {
 public:
  Draw(std::uint64_t seed, rapt::Device device, std::function<void(const Call&)> visit);

  [[nodiscard]] rapt::Device device() const { return device_; }
  [[nodiscard]] bool on_cpu() const { return device_.kind == rapt::Device::Kind::cpu; }
  [[nodiscard]] std::string problem() const { return problem_.str(); }

  Count between(Count first, Count last) { return first + choices_() % (last - first + 1); }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class T = Count>
  T pick(std::initializer_list<std::type_identity_t<T>> values) {
    return values.begin()[between(0, std::ssize(values) - 1)];
  }
  rapt::DType float_type();
  rapt::DType integer_type();
  /// Each axis is kept or becomes 1.
  rapt::Extents broadcast(rapt::Extents shape);

  /// Adds an option to the problem's description, and returns its value.
  template <class T>
  T note(const char* name, T value) {
    problem_ << name << '=' << value << ' ';
    return value;
  }
  /// Set one time in `count`, and then noted.
  bool flag(const char* name, int count) { return one_in(count) && note(name, true); }

  /// A tensor in a random layout. Without `values`, floats are from -2 to 2 and masks mostly true.
  rapt::View input(const std::string& name, rapt::DType dtype, const rapt::Extents& shape,
                   const Values& values = {});
  /// Integers from `first` to `last`.
  rapt::View integers(const std::string& name, const rapt::Extents& shape, Count first, Count last);
  /// The offsets of `sequences` that share `rows`, none of which is longer than `longest`.
  rapt::View offsets(const std::string& name, Count sequences, Count rows, Count longest);
  /// A table of the given shape that names each page of a pool of its size once.
  rapt::View page_table(const rapt::Extents& shape);
  rapt::View descale(const std::string& name, const rapt::Extents& shape);

  /// The next call may write these. Those after it may only read them.
  rapt::View output(const std::string& name, rapt::DType dtype, const rapt::Extents& shape);
  rapt::View output_like(const std::string& name, const rapt::View& like) {
    return output(name, like.dtype, like.shape);
  }
  rapt::Buffer buffer(const std::string& name, std::size_t bytes);

  /// Runs `body` with a workspace of its own, and shows the call to the visitor.
  void call(const std::string& operation, std::size_t workspace_bytes,
            const std::function<void(const rapt::Context&)>& body);

 private:
  enum class Layout : std::uint8_t { contiguous, permuted, padded, unaligned, strided, expanded };

  Layout draw_layout(bool may_expand);
  rapt::View tensor(const std::string& name, rapt::DType dtype, const rapt::Extents& shape,
                    Layout layout, bool writable);
  void* allocate(const std::string& name, std::size_t bytes, std::size_t offset, bool writable);
  double uniform(double first, double last);

  rapt::Device device_;
  std::function<void(const Call&)> visit_;
  std::mt19937_64 choices_;
  std::mt19937_64 values_;
  int unusual_layouts_;  ///< One tensor in this many is not contiguous. 0 for none.
  std::ostringstream problem_;
  std::vector<Range> ranges_;
  std::uintptr_t allocations_ = 0;
  std::deque<std::vector<std::byte>> memory_;
};

Count element_count(const rapt::Extents& shape);
rapt::Extents join(rapt::Extents first, const rapt::Extents& second);

/// Builds one, from lists, a function or both.
rapt::PackedMask draw_block_mask(Draw& draw, const rapt::Extents& shape);

// The kinds of problem.
void draw_attention(Draw& draw);
void draw_append(Draw& draw);
void draw_softmax(Draw& draw);
void draw_norm(Draw& draw);
void draw_merge(Draw& draw);
void draw_rotary(Draw& draw);
void draw_cross_entropy(Draw& draw);

}  // namespace random_calls
