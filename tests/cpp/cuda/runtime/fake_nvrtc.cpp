// A stand-in for libnvrtc.so that compiles nothing. Its image names the kernel's source file and
// configuration, which the stand-in driver then records with each launch. Its log lists the
// options.
#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "fake_driver.hpp"

namespace {

constexpr std::array kArchitectures{80, 86, 89, 90, 100, 120};

std::string_view between(std::string_view text, std::string_view before, std::string_view after) {
  text.remove_prefix(text.rfind(before) + before.size());
  return text.substr(0, text.find(after));
}

struct Program {
  std::string image;
  std::string log{};
};

Program& unwrap(nvrtcProgram program) { return *reinterpret_cast<Program*>(program); }

template <class T, class U>
nvrtcResult answer(T* result, U value) {
  *result = value;
  return NVRTC_SUCCESS;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 13;
  return answer(minor, 0);
}

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return "refused"; }

nvrtcResult nvrtcGetNumSupportedArchs(int* count) { return answer(count, kArchitectures.size()); }

nvrtcResult nvrtcGetSupportedArchs(int* architectures) {
  std::ranges::copy(kArchitectures, architectures);
  return NVRTC_SUCCESS;
}

/// `text` comes from `rapt::cuda::translation_unit`.
nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* text, const char* /*name*/,
                               int /*count*/, const char* const* /*headers*/,
                               const char* const* /*names*/) {
  std::string words(between(text, "RaptConfigWords{{", "}}"));
  std::ranges::replace_if(
      words, [](char letter) { return letter == 'U' || letter == ','; }, ' ');
  const std::string source(between(text, "#include \"", "\""));
  auto* made = new Program{fake::kImageHeader + source + " " + words};
  return answer(program, reinterpret_cast<nvrtcProgram>(made));
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete &unwrap(*program);
  return answer(program, nullptr);
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  for (int i = 0; i < count; ++i) unwrap(program).log.append(options[i]).append("\n");
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  return answer(size, unwrap(program).log.size() + 1);
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  return answer(std::ranges::copy(unwrap(program).log, log).out, '\0');
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  return answer(size, unwrap(program).image.size());
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) {
  std::ranges::copy(unwrap(program).image, image);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* size) {
  return nvrtcGetCUBINSize(program, size);
}

nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* image) { return nvrtcGetCUBIN(program, image); }
