#include "cuda/runtime/compiler.hpp"

#include <fstream>
#include <tuple>

#include "support.hpp"

namespace rapt::cuda {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

Compiler compiler_of(std::span<const SourceFile> sources) {
  return Compiler(Compiler::kNewestMajorVersion, sources);
}

TEST(Compiler, ReportsOnHopperCode) {
  const CompiledKernel kernel = compiler_of(kFillSources).compile(spec_of(FillConfig{}), 90);
  EXPECT_THAT(kernel.image, testing::StartsWith("\177ELF"));
  EXPECT_THAT(kernel.log, HasSubstr("'fill' for 'sm_90a'"));
  EXPECT_THAT(kernel.log, HasSubstr("0 bytes spill stores"));
}

TEST(Compiler, ConfigurationReachesTheCode) {
  const FillConfig config{.value = 123456789};
  EXPECT_THAT(compiler_of(kFillSources).compile(spec_of(config), 990).image,
              HasSubstr("123456789"));
}

TEST(Compiler, IgnoresFilesInTheWorkingFolder) {
  const Compiler compiler = compiler_of(kFillSources);
  const TemporaryFolder folder;
  for (const SourceFile& source : kFillSources) {
    fs::create_directories((folder.path() / source.path).parent_path());
    std::ofstream(folder.path() / source.path) << "#error read from disk\n";
  }
  const fs::path before = fs::current_path();
  fs::current_path(folder.path());
  EXPECT_NO_THROW(std::ignore = compiler.compile(spec_of(FillConfig{}), 80));
  fs::current_path(before);
}

TEST(Compiler, KeyFollowsSourcesConfigurationAndArchitecture) {
  auto edited = kFillSources;
  edited[0].text = "#pragma once\nstruct FillConfig { int shared; int value; };";
  const Compiler compiler = compiler_of(kFillSources);
  const FillConfig config;
  const std::string key = compiler.key(spec_of(config), 80);

  EXPECT_EQ(compiler_of(kFillSources).key(spec_of(config), 80), key);
  EXPECT_NE(compiler_of(edited).key(spec_of(config), 80), key);
  EXPECT_NE(compiler.key(spec_of(FillConfig{.value = 1}), 80), key);
  EXPECT_NE(compiler.key(spec_of(config), 86), key);
  EXPECT_THAT(key, HasSubstr(compiler.version()));
}

TEST(Compiler, RefusesAnNvrtcNewerThanTheDriver) {
  EXPECT_THAT([] { Compiler(11, kFillSources); }, fails_with("11.x"));
}

TEST(CompilerDeathTest, NamesABadOverride) {
  const auto open = [] {
    setenv("RAPT_NVRTC", "/missing/libnvrtc.so", 1);
    std::_Exit(testing::Matches(fails_with("RAPT_NVRTC must name"))([] { Compiler(); }) ? 0 : 1);
  };
  EXPECT_EXIT(open(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace rapt::cuda
