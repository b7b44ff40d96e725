#pragma once

#include <gmock/gmock.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include <rapt/error.hpp>

#include "cuda/runtime/compiler.hpp"

namespace rapt::cuda {

inline constexpr int kNobody = 65534;  ///< A user who owns nothing.

struct FillConfig {
  static constexpr const char* kSource = "cuda/kernels/fill.cu";
  static constexpr const char* kEntry = "fill";

  int value = 0;
  int shared = 0;

  [[nodiscard]] static int threads() { return 128; }
  [[nodiscard]] int shared_bytes() const { return shared; }
};

/// A kernel for `FillConfig`, which refuses negative values.
inline constexpr std::array<SourceFile, 2> kFillSources{{
    {"rules/fill.hpp", "#pragma once\nstruct FillConfig { int value; int shared; };"},
    {FillConfig::kSource, R"(
      #include "rules/fill.hpp"
      #include "rules/fill.hpp"
      constexpr auto kConfig = RAPT_CONFIG(FillConfig);
      static_assert(kConfig.value >= 0, "negative value");
      extern "C" __global__ void fill(int* out) { out[threadIdx.x] = kConfig.value; })"},
}};

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string pattern = testing::TempDir() + "rapt-XXXXXX";
    path_ = mkdtemp(pattern.data());
  }
  ~TemporaryFolder() { std::filesystem::remove_all(path_); }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  [[nodiscard]] std::vector<std::filesystem::path> files() const {
    std::vector<std::filesystem::path> files;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(path_)) {
      if (entry.is_regular_file()) files.push_back(entry.path());
    }
    return files;
  }

 private:
  std::filesystem::path path_;
};

/// Matches a callable that throws an `Error` whose message holds `text`.
inline auto fails_with(const char* text) {
  return testing::ThrowsMessage<Error>(testing::HasSubstr(text));
}

}  // namespace rapt::cuda
