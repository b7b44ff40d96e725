#include "draw.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include <rapt/status.hpp>

namespace random_calls {
namespace {

using rapt::DType;
using rapt::Extents;
using rapt::View;

// No process can map these addresses, so a stray access by the host ends the program.
constexpr std::uintptr_t kFirstAddress = 0x5a00'0000'0000'0000;
constexpr int kRangeBits = 48;
constexpr std::size_t kAlignment = 256;

/// Rounds towards zero to a small float, and flushes what it cannot hold as a normal number.
std::uint64_t narrow_float(float value, int exponent_bits, int fraction_bits) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const int exponent = static_cast<int>(bits >> 23 & 0xff) - 128 + (1 << (exponent_bits - 1));
  if (exponent <= 0) return 0;
  return ((bits >> 31) << exponent_bits | exponent) << fraction_bits |
         (bits & 0x7fffff) >> (23 - fraction_bits);
}

std::uint64_t encode(double value, DType dtype) {
  const auto single = static_cast<float>(value);
  if (dtype == DType::float32) return std::bit_cast<std::uint32_t>(single);
  if (dtype == DType::bfloat16) return narrow_float(single, 8, 7);
  if (dtype == DType::float16) return narrow_float(single, 5, 10);
  if (dtype == DType::float8_e4m3) return narrow_float(single, 4, 3);
  return static_cast<Count>(value);
}

void fill(const View& view, const Values& values) {
  const int bytes = rapt::size_of(view.dtype);
  for (Count index = 0, count = element_count(view.shape); index < count; ++index) {
    Count offset = 0;
    Count rest = index;
    for (int axis = view.shape.rank() - 1; axis >= 0; rest /= view.shape[axis--]) {
      offset += rest % view.shape[axis] * view.strides[axis];
    }
    static_assert(std::endian::native == std::endian::little);
    const std::uint64_t bits = encode(values(index), view.dtype);
    std::memcpy(static_cast<std::byte*>(view.data) + offset * bytes, &bits, bytes);
  }
}

/// Keeps an earlier call's tensor maps from showing through those that a launch leaves unset.
[[gnu::noinline]] void clear_stack() {
  std::array<std::byte, 1 << 17> frames;
  explicit_bzero(frames.data(), frames.size());
}

std::ostream& operator<<(std::ostream& stream, const Extents& extents) {
  for (int axis = 0; axis < extents.rank(); ++axis)
    stream << (axis > 0 ? "," : "") << extents[axis];
  return stream;
}

}  // namespace

Count element_count(const Extents& shape) {
  return std::accumulate(shape.begin(), shape.end(), Count{1}, std::multiplies{});
}

Extents join(Extents first, const Extents& second) {
  for (const Count extent : second) first.push_back(extent);
  return first;
}

Draw::Draw(std::uint64_t seed, rapt::Device device, std::function<void(const Call&)> visit)
    : device_(device),
      visit_(std::move(visit)),
      choices_(seed),
      values_(~seed),
      unusual_layouts_(pick<int>({0, 8, 3, 1})) {}

DType Draw::float_type() { return pick<DType>({DType::float16, DType::bfloat16, DType::float32}); }

DType Draw::integer_type() { return pick<DType>({DType::int32, DType::int64}); }

Extents Draw::broadcast(Extents shape) {
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (one_in(axis == shape.rank() - 1 ? 10 : 3)) shape[axis] = 1;
  }
  return shape;
}

double Draw::uniform(double first, double last) {
  return first + (last - first) * std::ldexp(static_cast<double>(values_() >> 11), -53);
}

Draw::Layout Draw::draw_layout(bool may_expand) {
  if (unusual_layouts_ == 0 || !one_in(unusual_layouts_)) return Layout::contiguous;
  return pick<Layout>({Layout::permuted, Layout::padded, Layout::unaligned, Layout::strided,
                       may_expand ? Layout::expanded : Layout::permuted});
}

void* Draw::allocate(const std::string& name, std::size_t bytes, std::size_t offset,
                     bool writable) {
  std::uintptr_t begin = kFirstAddress + (allocations_++ << kRangeBits);
  if (on_cpu()) {
    // Filled with NaN of every float type, so that reading what was never written shows.
    const auto& block = memory_.emplace_back(kAlignment + offset + bytes, std::byte{0xff});
    begin = (reinterpret_cast<std::uintptr_t>(block.data()) / kAlignment + 1) * kAlignment;
  }
  ranges_.push_back({name, begin + offset, bytes, writable});
  return std::bit_cast<void*>(begin + offset);
}

View Draw::tensor(const std::string& name, DType dtype, const Extents& shape, Layout layout,
                  bool writable) {
  const int rank = shape.rank();
  std::vector<int> inner_first(rank);
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  if (layout == Layout::permuted && rank > 1) {
    const int fixed = rank > 2 && !one_in(3) ? 1 : 0;  // Rows usually stay contiguous.
    const Count first = between(fixed, rank - 2);
    std::swap(inner_first[first], inner_first[between(first + 1, rank - 1)]);
  }
  const Count padding = layout == Layout::padded ? pick({1, 4, 16, 64}) : 0;
  const Count expanded = layout == Layout::expanded ? between(0, std::max(rank - 1, 0)) : -1;

  View view{.dtype = dtype, .shape = shape, .strides = shape};
  Count stride = layout == Layout::strided ? 2 : 1;
  Count span = 1;
  for (const int axis : inner_first) {
    view.strides[axis] = axis == expanded ? 0 : stride;
    span += (shape[axis] - 1) * view.strides[axis];
    if (axis != expanded) stride *= std::max<Count>(shape[axis], 1);
    if (axis == rank - 1) stride += padding;
  }
  if (element_count(shape) == 0) span = 0;
  const int bytes = rapt::size_of(dtype);
  view.data = allocate(name, span * bytes, layout == Layout::unaligned ? bytes : 0, writable);

  constexpr std::array kTypes{"bool", "i32", "i64", "fp16", "bf16", "fp32", "fp8"};
  problem_ << name << '=' << kTypes.at(static_cast<int>(dtype)) << '(' << shape << ')';
  if (layout == Layout::unaligned) {
    problem_ << "unaligned";
  } else if (layout != Layout::contiguous) {
    problem_ << "strides(" << view.strides << ')';
  }
  problem_ << ' ';
  return view;
}

View Draw::input(const std::string& name, DType dtype, const Extents& shape, const Values& values) {
  // Given values may have to differ from one another, which an expanded axis would prevent.
  const View view = tensor(name, dtype, shape, draw_layout(!values), /*writable=*/false);
  const Values usual = [&](Count) {
    return dtype == DType::boolean ? uniform(0.7, 2) : uniform(-2, 2);
  };
  if (on_cpu()) fill(view, values ? values : usual);
  return view;
}

View Draw::integers(const std::string& name, const Extents& shape, Count first, Count last) {
  return input(name, integer_type(), shape,
               [&](Count) { return std::floor(uniform(first, last + 1)); });
}

View Draw::offsets(const std::string& name, Count sequences, Count rows, Count longest) {
  Count end = 0;
  return input(name, integer_type(), {sequences + 1}, [&](Count index) {
    const Count least = std::max(end, rows - (sequences - index) * longest);
    const Count most = std::min(end + longest, rows);
    return end = index == 0 ? 0 : static_cast<Count>(uniform(least, most + 1));
  });
}

View Draw::page_table(const Extents& shape) {
  const Count pool = element_count(shape);
  return input("page_table", integer_type(), shape, [&](Count index) { return pool - 1 - index; });
}

View Draw::descale(const std::string& name, const Extents& shape) {
  return input(name, DType::float32, broadcast(shape), [&](Count) { return uniform(0.5, 1.5); });
}

View Draw::output(const std::string& name, DType dtype, const Extents& shape) {
  return tensor(name, dtype, shape, draw_layout(false), /*writable=*/true);
}

rapt::Buffer Draw::buffer(const std::string& name, std::size_t bytes) {
  return {allocate(name, bytes, one_in(4) ? 16 : 0, /*writable=*/true), bytes};
}

void Draw::call(const std::string& operation, std::size_t workspace_bytes,
                const std::function<void(const rapt::Context&)>& body) {
  const auto lasting = std::ssize(ranges_);
  rapt::Context context{.workspace = buffer("workspace", workspace_bytes),
                        .threads = on_cpu() ? pick<int>({1, 1, 3}) : 0};
  std::int32_t* const status = rapt::status_word(device_);
  ranges_.push_back({"status", reinterpret_cast<std::uintptr_t>(status), sizeof(*status), true});
  if (!one_in(4)) context.status = status;

  fake::state().launches.clear();
  clear_stack();
  body(context);
  visit_({operation, problem(), ranges_, std::move(fake::state().launches)});

  ranges_.erase(ranges_.begin() + lasting, ranges_.end());
  for (Range& range : ranges_) range.writable = false;
}

}  // namespace random_calls
