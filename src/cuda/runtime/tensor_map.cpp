#include <array>
#include <bit>
#include <optional>
#include <sstream>

#include "cuda/runtime/driver.hpp"

namespace rapt::cuda {
namespace {

/// Maps are used only for copies, so any type of the right size will do.
CUtensorMapDataType data_type(int element_bytes) {
  if (element_bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
}

std::string describe(const TensorMapSpec& spec) {
  std::ostringstream text;
  text << "mapping " << spec.element_bytes << "-byte elements at " << spec.data << ", extents";
  for (const u64 extent : spec.extents) text << ' ' << extent;
  text << ", byte strides";
  for (const u64 stride : spec.byte_strides) text << ' ' << stride;
  text << ", box";
  for (const u32 side : spec.box) text << ' ' << side;
  text << ", swizzle " << spec.swizzle_bytes;
  return text.str();
}

TensorMap ask_driver(const TensorMapSpec& spec) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap) && sizeof(u64) == sizeof(cuuint64_t));
  constexpr std::array<cuuint32_t, 4> kEveryElement{1, 1, 1, 1};
  const auto extents = std::bit_cast<std::array<cuuint64_t, 4>>(spec.extents);
  const auto strides = std::bit_cast<std::array<cuuint64_t, 3>>(spec.byte_strides);

  const Driver& driver = Driver::get();
  TensorMap map{};
  const CUresult result = driver.cuTensorMapEncodeTiled(
      reinterpret_cast<CUtensorMap*>(&map), data_type(spec.element_bytes), extents.size(),
      const_cast<void*>(spec.data), extents.data(), strides.data(), spec.box, kEveryElement.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE,
      spec.swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) driver.check(result, describe(spec).c_str());
  return map;
}

}  // namespace

// A map is a function of its spec alone, and a caching allocator hands out the same addresses step
// after step, so each thread remembers its recent ones.
TensorMap encode_tensor_map(const TensorMapSpec& spec) {
  struct Recent {
    TensorMap map;
    std::optional<TensorMapSpec> spec;
  };
  constexpr int kIndexBits = 7;
  constexpr u64 kGoldenRatio = 0x9e3779b97f4a7c15;
  thread_local std::vector<Recent> entries(1 << kIndexBits);

  Recent& entry =
      entries[(std::bit_cast<u64>(spec.data) + spec.box[1]) * kGoldenRatio >> (64 - kIndexBits)];
  if (entry.spec != spec) entry = {ask_driver(spec), spec};
  return entry.map;
}

}  // namespace rapt::cuda
