// NVRTC, opened at run time. Nothing here needs a GPU or a driver.
#pragma once

#include <nvrtc.h>

#include <filesystem>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "cuda/runtime/environment.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

struct SourceFile {
  const char* path;  ///< As an #include names it.
  const char* text;
};

/// The device code, which the library carries as text. The build generates the definition.
std::span<const SourceFile> embedded_sources();

struct CompiledKernel {
  /// A cubin, or PTX for the driver to finish if the GPU is newer than this NVRTC.
  std::string image;
  std::string log;  ///< Warnings, and for a cubin the report of `ptxas -v`.
};

/// The text that NVRTC is given: it defines RAPT_CONFIG and includes the kernel's file.
std::string translation_unit(const KernelSpec& spec);

class Compiler {
  void* library_;

 public:
  static constexpr int kNewestMajorVersion = 13;

  /// Opens the NVRTC that RAPT_NVRTC names, else the first found that is no newer than CUDA
  /// `newest_major`. Throws if there is none.
  explicit Compiler(int newest_major = kNewestMajorVersion,
                    std::span<const SourceFile> sources = embedded_sources());

  /// Such as "13.0".
  [[nodiscard]] std::string version() const;
  /// The library that was opened.
  [[nodiscard]] std::filesystem::path file() const;

  /// `architecture` is a compute capability times ten. Thread-safe.
  [[nodiscard]] CompiledKernel compile(const KernelSpec& spec, int architecture) const;

  /// Describes all that the result of `compile` depends on.
  [[nodiscard]] std::string key(const KernelSpec& spec, int architecture) const;

 private:
  [[nodiscard]] std::vector<std::string> options(int architecture) const;
  void check(nvrtcResult result) const;

  RAPT_IMPORT(nvrtcCompileProgram);
  RAPT_IMPORT(nvrtcCreateProgram);
  RAPT_IMPORT(nvrtcDestroyProgram);
  RAPT_IMPORT(nvrtcGetCUBIN);
  RAPT_IMPORT(nvrtcGetCUBINSize);
  RAPT_IMPORT(nvrtcGetErrorString);
  RAPT_IMPORT(nvrtcGetNumSupportedArchs);
  RAPT_IMPORT(nvrtcGetPTX);
  RAPT_IMPORT(nvrtcGetPTXSize);
  RAPT_IMPORT(nvrtcGetProgramLog);
  RAPT_IMPORT(nvrtcGetProgramLogSize);
  RAPT_IMPORT(nvrtcGetSupportedArchs);
  RAPT_IMPORT(nvrtcVersion);

  std::pair<int, int> version_;
  std::set<int> architectures_;  ///< Those that this NVRTC knows.
  std::vector<const char*> paths_;
  std::vector<const char*> texts_;
  std::string identity_;  ///< Of this NVRTC and these sources.
};

}  // namespace rapt::cuda
