#include "random_calls.hpp"

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "draw.hpp"
#include "kernel_parameters.hpp"

namespace random_calls {
namespace {

void use_stand_ins() {
  setenv("RAPT_NVRTC", FAKE_NVRTC, 1);
  setenv("RAPT_CACHE_DIR", "/dev/null", 1);
  fake::state().gpus.assign(kGpus.begin(), kGpus.end());
  fake::state().read_parameters = [](const fake::Launch& launch, const void* parameter) {
    return read_parameter(launch.source, launch.configuration, parameter);
  };
}

}  // namespace

const Range* Call::range_of(std::uint64_t word) const {
  const auto found = std::ranges::find_if(ranges, [&](const Range& it) { return it.holds(word); });
  return found == ranges.end() ? nullptr : &*found;
}

void run(std::uint64_t seed, rapt::Device device, const std::function<void(const Call&)>& visit) {
  if (device.kind != rapt::Device::Kind::cpu) use_stand_ins();
  const auto run_problem = [&](void (*problem)(Draw&)) {
    Draw draw(seed, device, visit);
    try {
      problem(draw);
    } catch (const rapt::Error& error) {
      throw Refusal("seed " + std::to_string(seed) + ": " + draw.problem() +
                    "was refused: " + error.what());
    }
  };
  run_problem([](Draw& draw) {
    if (!draw.one_in(6)) return draw_attention(draw);
    draw.pick<void (*)(Draw&)>({draw_append, draw_softmax, draw_norm})(draw);
  });
  if (seed % 10 == 0) run_problem(draw_merge);
  if (seed % 10 == 3) run_problem(draw_rotary);
  if (seed % 10 == 7) run_problem(draw_cross_entropy);
}

std::string describe(const Call& call, const fake::Launch& launch) {
  std::ostringstream text;
  const CUlaunchConfig& config = launch.config;
  text << launch.entry;
  if (launch.entry != fake::kMemset) {
    text << " grid=" << config.gridDimX << ',' << config.gridDimY << ',' << config.gridDimZ
         << " block=" << config.blockDimX << ',' << config.blockDimY << ',' << config.blockDimZ
         << " shared=" << config.sharedMemBytes << " programmatic=" << launch.is_programmatic();
  }
  for (const CUlaunchAttribute& attribute : launch.attributes) {
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      text << " cluster=" << attribute.value.clusterDim.x;
    } else if (attribute.id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      text << " attribute" << attribute.id << '=' << attribute.value.priority;
    }
  }
  text << std::hex << " configuration=";
  for (const std::uint32_t word : launch.configuration) text << word << ',';
  text << " parameters=";
  for (const std::uint64_t word : launch.parameters) {
    const Range* range = call.range_of(word);
    if (range != nullptr) text << range->name << '+';
    text << (range != nullptr ? word - range->begin : word) << ',';
  }
  return text.str();
}

}  // namespace random_calls
