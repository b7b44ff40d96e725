#include "cuda/runtime/compiler.hpp"

#include <algorithm>
#include <cstring>
#include <memory>

#include "cuda/runtime/environment.hpp"
#include "score/registry.hpp"

namespace rapt::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::pair kOldestVersion{12, 4};
constexpr std::pair kFirstWithOwnCache{12, 9};
constexpr int kHopper = 90;

std::string dotted(std::pair<int, int> version) {
  return std::to_string(version.first) + "." + std::to_string(version.second);
}

/// The program or shared library that holds `function`.
template <class Function>
fs::path file_of(Function* function) {
  Dl_info info{};
  return dladdr(reinterpret_cast<void*>(function), &info) != 0 ? info.dli_fname : "";
}

/// Where to look for NVRTC, in order. The empty path leaves the search to the dynamic loader.
std::vector<fs::path> search_folders() {
  // In a Python installation this code is in site-packages/rapt, beside NVIDIA's wheels.
  const fs::path wheels = file_of(&search_folders).parent_path().parent_path() / "nvidia";
  std::vector<fs::path> folders;
  if (wheels.is_absolute()) folders = {wheels / "cu13/lib", wheels / "cuda_nvrtc/lib"};
  if (const fs::path home = setting("CUDA_HOME"); !home.empty()) {
    folders.insert(folders.end(), {home / "lib64", home / "lib"});
  }
  folders.emplace_back();
  folders.emplace_back("/usr/local/cuda/lib64");
  return folders;
}

void* open_nvrtc(int newest_major) {
  if (const fs::path path = setting("RAPT_NVRTC"); !path.empty()) {
    if (void* library = dlopen(path.c_str(), RTLD_LAZY)) return library;
    fail(Error::Kind::unsupported, "RAPT_NVRTC must name a libnvrtc.so, but: ", dlerror());
  }
  const auto open_in = [&](const fs::path& folder, int flags) -> void* {
    for (int major = newest_major; major >= kOldestVersion.first; --major) {
      const fs::path file = folder / ("libnvrtc.so." + std::to_string(major));
      if (void* library = dlopen(file.c_str(), RTLD_LAZY | flags)) return library;
    }
    return nullptr;
  };
  if (void* loaded = open_in({}, RTLD_NOLOAD)) return loaded;
  for (const fs::path& folder : search_folders()) {
    if (void* library = open_in(folder, 0)) return library;
  }
  fail(Error::Kind::unsupported, "running on a GPU needs NVRTC ", dotted(kOldestVersion).c_str(),
       " to ", newest_major,
       ".x, and none was found: install a CUDA build of PyTorch, or set CUDA_HOME to a "
       "CUDA toolkit or RAPT_NVRTC to a libnvrtc.so");
}

}  // namespace

std::string translation_unit(const KernelSpec& spec) {
  std::vector<u32> words(spec.config.size() / sizeof(u32));
  std::memcpy(words.data(), spec.config.data(), spec.config.size());
  std::string text = "struct RaptConfigWords { unsigned words[" + std::to_string(words.size()) +
                     "]; };\n#define RAPT_CONFIG(Type) __builtin_bit_cast(Type, (RaptConfigWords{{";
  for (const u32 word : words) text += std::to_string(word) + "U,";
  text += "}}))\n#define RAPT_SCORE_NODES(F)";
  for (const ScoreNode& node : score::Registry::get().nodes(spec.program)) {
    const char* separator = " F(";
    for (const u8 field : std::bit_cast<std::array<u8, sizeof node>>(node)) {
      text += std::exchange(separator, ",") + std::to_string(field);
    }
    text += ')';
  }
  text += '\n';
  static const int delay = integer_setting("RAPT_CUDA_DELAY_US", "microseconds, such as 50", 0);
  if (spec.auxiliary && delay > 0) text += "#define RAPT_DELAY_US " + std::to_string(delay) + "\n";
  return text + "#include \"" + spec.source + "\"\n";
}

Compiler::Compiler(int newest_major, std::span<const SourceFile> sources)
    : library_(open_nvrtc(newest_major)) {
  check(nvrtcVersion(&version_.first, &version_.second));
  const fs::path path = file();
  if (version_ < kOldestVersion || version_.first > newest_major) {
    fail(Error::Kind::unsupported, path.c_str(), " is NVRTC ", version().c_str(),
         ", but Rapt needs ", dotted(kOldestVersion).c_str(), " or later and this driver needs ",
         newest_major, ".x or earlier: set RAPT_NVRTC to another");
  }
  // NVRTC asks for this companion by name alone, which fails unless it is loaded or on the path.
  dlopen((path.parent_path() / ("libnvrtc-builtins.so." + version())).c_str(), RTLD_LAZY);

  int count = 0;
  check(nvrtcGetNumSupportedArchs(&count));
  std::vector<int> supported(count);
  check(nvrtcGetSupportedArchs(supported.data()));
  architectures_.insert(supported.begin(), supported.end());

  std::string all_sources;
  for (const SourceFile& source : sources) {
    paths_.push_back(source.path);
    texts_.push_back(source.text);
    all_sources.append(source.path).append(1, '\0').append(source.text).append(1, '\0');
  }
  // NVRTC does not report its patch level, so the size of its file stands in.
  std::error_code unknown_size;
  identity_ = "nvrtc " + version() + " " + std::to_string(fs::file_size(path, unknown_size)) +
              " sources " + std::to_string(std::hash<std::string>{}(all_sources));
}

std::string Compiler::version() const { return dotted(version_); }

fs::path Compiler::file() const { return file_of(nvrtcVersion).lexically_normal(); }

std::vector<std::string> Compiler::options(int architecture) const {
  // No fast-math and no flush to zero: a kernel asks for each approximation by name.
  std::vector<std::string> options{"-std=c++20", "-default-device", "-DNDEBUG"};
  if (architectures_.contains(architecture)) {
    options.push_back("-arch=sm_" + std::to_string(architecture) +
                      (architecture == kHopper ? "a" : ""));
    options.emplace_back("--ptxas-options=-v");
  } else {
    const auto newer = architectures_.upper_bound(architecture);
    const int nearest = newer == architectures_.begin() ? architecture : *std::prev(newer);
    options.push_back("-arch=compute_" + std::to_string(nearest));
  }
  if (version_ >= kFirstWithOwnCache) options.emplace_back("--no-cache");
  return options;
}

std::string Compiler::key(const KernelSpec& spec, int architecture) const {
  std::string key = identity_;
  for (const std::string& option : options(architecture)) key += " " + option;
  return key + "\n" + translation_unit(spec);
}

CompiledKernel Compiler::compile(const KernelSpec& spec, int architecture) const {
  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, translation_unit(spec).c_str(), "rapt_kernel.cu",
                           static_cast<int>(paths_.size()), texts_.data(), paths_.data()));
  const std::unique_ptr<nvrtcProgram, decltype(nvrtcDestroyProgram)> owner(&program,
                                                                           nvrtcDestroyProgram);
  const auto fetch = [&](auto get_size, auto get) {
    std::size_t size = 0;
    check(get_size(program, &size));
    std::string bytes(size, '\0');
    check(get(program, bytes.data()));
    return bytes;
  };

  const std::vector<std::string> flags = options(architecture);
  std::vector<const char*> arguments(flags.size());
  std::ranges::transform(flags, arguments.begin(), &std::string::c_str);
  const nvrtcResult result =
      nvrtcCompileProgram(program, static_cast<int>(arguments.size()), arguments.data());

  std::string log = fetch(nvrtcGetProgramLogSize, nvrtcGetProgramLog);
  log.resize(std::strlen(log.c_str()));
  if (result != NVRTC_SUCCESS) {
    fail(Error::Kind::runtime, "NVRTC ", version().c_str(), " could not compile ", spec.source,
         " for sm_", architecture, " (", nvrtcGetErrorString(result), "):\n", log.c_str());
  }
  return {.image = architectures_.contains(architecture) ? fetch(nvrtcGetCUBINSize, nvrtcGetCUBIN)
                                                         : fetch(nvrtcGetPTXSize, nvrtcGetPTX),
          .log = std::move(log)};
}

void Compiler::check(nvrtcResult result) const {
  if (result == NVRTC_SUCCESS) return;
  fail(Error::Kind::runtime, "NVRTC failed: ", nvrtcGetErrorString(result));
}

}  // namespace rapt::cuda
