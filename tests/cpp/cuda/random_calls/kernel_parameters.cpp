// A launch does not tell the driver how large its parameter is, and the padding in one holds stale
// bytes of the stack, addresses among them. So this file, alone among the random calls, sees the
// library's private headers. kernel_parameters.cmake reads each kernel's type from its signature.
#include "kernel_parameters.hpp"

#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "../runtime/fake_driver.hpp"
#include "tests/cpp/cuda/random_calls/library_types.hpp"

namespace random_calls {
namespace {

using Words = std::vector<std::uint64_t>;

// GCC 12.2's __builtin_clear_padding clears the wrong bytes after an array of structs. So the
// padding is found as the zeros of a constant whose scalars are all set, with braces elided.
#pragma GCC diagnostic ignored "-Wmissing-braces"

constexpr std::uint64_t kEveryByte = 0x0101'0101'0101'0101;
constexpr std::uint64_t kStartsMap = 2 * kEveryByte;

template <class T>
T pointee{};

/// Converts to a number whose bytes are all 1, to a pointer that is not null, or to a marked map.
template <std::size_t>
struct Ones {
  template <class T>
  requires(!std::is_aggregate_v<T>) constexpr operator T() const {
    if constexpr (std::is_pointer_v<T>) {
      using Pointee = std::remove_cv_t<std::remove_pointer_t<T>>;
      return &pointee<std::conditional_t<std::is_void_v<Pointee>, char, Pointee>>;
    } else {
      std::array<unsigned char, sizeof(T)> bytes{};
      bytes.fill(1);
      return std::bit_cast<T>(bytes);
    }
  }
  constexpr operator TensorMap() const { return {{kStartsMap}}; }
};

template <class T, std::size_t... kIndex>
constexpr bool takes(std::index_sequence<kIndex...> /*scalars*/) {
  return requires { T{Ones<kIndex>{}...}; };
}

template <class T, std::size_t kLeast = 0, std::size_t kMost = sizeof(T)>
constexpr std::size_t scalar_count() {
  constexpr std::size_t kMiddle = (kLeast + kMost + 1) / 2;
  if constexpr (kLeast == kMost) {
    return kMost;
  } else if constexpr (takes<T>(std::make_index_sequence<kMiddle>{})) {
    return scalar_count<T, kMiddle, kMost>();
  } else {
    return scalar_count<T, kLeast, kMiddle - 1>();
  }
}

template <class T>
Words words_of(const void* object) {
  Words words((sizeof(T) + 7) / 8);
  std::memcpy(words.data(), object, sizeof(T));
  return words;
}

template <class T, std::size_t... kIndex>
Words pattern_of(std::index_sequence<kIndex...> /*scalars*/) {
  static constexpr T kOnes{Ones<kIndex>{}...};
  return words_of<T>(&kOnes);
}

/// Zeroes the padding, and each tensor map that the launch left unset.
Words clean(Words words, const Words& pattern) {
  for (std::size_t i = 0; i < words.size(); ++i) {
    if (pattern[i] == kStartsMap) {
      CUtensorMap map;
      std::memcpy(&map, &words[i], sizeof(map));
      if (!fake::is_encoded(map)) std::memset(&words[i], 0, sizeof(map));
      i += std::size(map.opaque) - 1;
    } else if (const bool is_pointer = (pattern[i] & ~kEveryByte) != 0; !is_pointer) {
      words[i] &= pattern[i] * 0xff;
    }
  }
  return words;
}

template <class Params>
Words read_as(const void* parameter) {
  static_assert(std::is_aggregate_v<Params>);
  static const Words pattern =
      pattern_of<Params>(std::make_index_sequence<scalar_count<Params>()>{});
  return clean(words_of<Params>(parameter), pattern);
}

/// By source file.
auto& readers() {
  static std::map<std::string, Words (*)(const void*)> readers;
  return readers;
}

template <class Params>
void add_reader(const char* source) {
  readers()[source] = read_as<Params>;
}

}  // namespace
}  // namespace random_calls

#include "kernel_parameters.inc"

namespace random_calls {

Words read_parameter(const std::string& source, std::span<const std::uint32_t> configuration,
                     const void* parameter) {
  Words words;
  const auto read = [&]<class Params>() { words = read_as<Params>(parameter); };
  if (with_configured_type(source, configuration, read)) return words;
  if (readers().empty()) add_readers();
  const auto reader = readers().find(source);
  if (reader == readers().end()) {
    throw std::runtime_error("kernel_parameters.cmake found no parameter type in " + source);
  }
  return reader->second(parameter);
}

}  // namespace random_calls
