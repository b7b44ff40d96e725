#include "cuda/runtime/disk_cache.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <sstream>
#include <utility>

namespace rapt::cuda {
namespace {

namespace fs = std::filesystem;

std::string digest(std::string_view bytes) {
  return std::to_string(std::hash<std::string_view>{}(bytes));
}

/// It covers the key too, so an entry whose name collides with another's is a miss.
std::string checksum(std::string_view key, std::string_view value) {
  return digest(std::string(key).append(value));
}

}  // namespace

DiskCache::DiskCache(const fs::path& root)
    : folder_(root.empty() ? root : root / ("kernels-" + std::to_string(geteuid()))) {}

fs::path DiskCache::default_root() {
  for (const auto& [variable, below] :
       {std::pair{"RAPT_CACHE_DIR", ""}, {"XDG_CACHE_HOME", "rapt"}, {"HOME", ".cache/rapt"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(value) / below;
  }
  return {};
}

bool DiskCache::is_private() const {
  struct stat status {};
  return lstat(folder_.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

fs::path DiskCache::path_of(std::string_view key) const { return folder_ / digest(key); }

std::optional<std::string> DiskCache::find(std::string_view key) const {
  if (!is_private()) return std::nullopt;
  std::ifstream file(path_of(key), std::ios::binary);
  std::string expected;
  if (!std::getline(file, expected)) return std::nullopt;
  std::ostringstream rest;
  rest << file.rdbuf();
  std::string value = std::move(rest).str();
  if (checksum(key, value) != expected) return std::nullopt;
  return value;
}

void DiskCache::store(std::string_view key, std::string_view value) const {
  std::error_code error;
  fs::create_directories(folder_.parent_path(), error);
  mkdir(folder_.c_str(), S_IRWXU);
  if (!is_private()) return;

  std::string draft = folder_ / "draft-XXXXXX";
  const int descriptor = mkstemp(draft.data());
  if (descriptor < 0) return;
  const std::string entry = (checksum(key, value) + "\n").append(value);
  const bool written = write(descriptor, entry.data(), entry.size()) == std::ssize(entry);
  // No sync: an entry that a crash cuts short fails its checksum.
  if (close(descriptor) != 0 || !written || rename(draft.c_str(), path_of(key).c_str()) != 0) {
    unlink(draft.c_str());
  }
}

}  // namespace rapt::cuda
