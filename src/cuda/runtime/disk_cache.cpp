#include "cuda/runtime/disk_cache.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "cuda/runtime/environment.hpp"

namespace rapt::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTemporary = "draft-";

std::string digest(std::string_view bytes) {
  return std::to_string(std::hash<std::string_view>{}(bytes));
}

/// It covers the key too, so an entry whose name collides with another's is a miss.
std::string checksum(std::string_view key, std::string_view value) {
  return digest(std::string(key).append(value));
}

bool is_ours(const struct stat& status) {
  return status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

}  // namespace

DiskCache::DiskCache(const fs::path& root)
    : folder_(root.empty() ? root : root / ("kernels-" + std::to_string(geteuid()))) {}

fs::path DiskCache::default_root() {
  for (const auto& [variable, below] :
       {std::pair{"RAPT_CACHE_DIR", ""}, {"XDG_CACHE_HOME", "rapt"}, {"HOME", ".cache/rapt"}}) {
    if (const fs::path value = setting(variable); !value.empty()) return value / below;
  }
  return {};
}

bool DiskCache::is_private() const {
  struct stat status {};
  return lstat(folder_.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && is_ours(status);
}

std::optional<std::string> DiskCache::folder_fault() const {
  if (folder_.empty()) return "HOME is not set: set RAPT_CACHE_DIR to a folder";
  std::error_code error;
  if (!fs::exists(fs::symlink_status(folder_, error)) || is_private()) return std::nullopt;
  return folder_.string() +
         " must be a folder that only this user can write to: remove it, or set RAPT_CACHE_DIR";
}

std::string DiskCache::write_fault(int error) const {
  return "cannot write to " + folder_.string() + " (" + std::generic_category().message(error) +
         "): set RAPT_CACHE_DIR to a folder that can be written";
}

std::optional<std::string> DiskCache::find(std::string_view key) const {
  if (!is_private()) return std::nullopt;
  const int descriptor = open((folder_ / digest(key)).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return std::nullopt;
  // Whoever owns the root can swap the folder at any moment, so the open file is checked too.
  struct stat status {};
  const bool ours = fstat(descriptor, &status) == 0 && is_ours(status) && S_ISREG(status.st_mode);
  std::string entry(ours ? status.st_size : 0, '\0');
  const bool whole = read(descriptor, entry.data(), entry.size()) == std::ssize(entry);
  close(descriptor);

  const std::size_t line = entry.find('\n');
  if (!whole || line == std::string::npos) return std::nullopt;
  std::string value = entry.substr(line + 1);
  if (checksum(key, value) != entry.substr(0, line)) return std::nullopt;
  return value;
}

std::optional<std::string> DiskCache::store(std::string_view key, std::string_view value) const {
  if (auto fault = folder_fault()) return fault;
  std::error_code error;
  fs::create_directories(folder_.parent_path(), error);
  if (mkdir(folder_.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
    return write_fault(error ? error.value() : errno);
  }
  if (!is_private()) return write_fault(EPERM);

  const fs::path path = folder_ / digest(key);
  std::string temporary = folder_ / (std::string(kTemporary) + "XXXXXX");
  const int descriptor = mkostemp(temporary.data(), O_CLOEXEC);
  if (descriptor < 0) return write_fault(errno);
  const std::string entry = (checksum(key, value) + "\n").append(value);
  errno = ENOSPC;  // A short write sets none.
  const bool written = write(descriptor, entry.data(), entry.size()) == std::ssize(entry);
  // No sync: an entry that a crash cuts short fails its checksum.
  if (close(descriptor) == 0 && written && rename(temporary.c_str(), path.c_str()) == 0) return {};
  std::string fault = write_fault(errno);
  unlink(temporary.c_str());
  return fault;
}

std::string DiskCache::describe() const {
  if (const auto fault = folder_fault()) return "none; " + *fault;
  std::error_code error;
  int entries = 0;
  std::uintmax_t bytes = 0;
  for (const fs::directory_entry& file : fs::directory_iterator(folder_, error)) {
    const std::uintmax_t size = file.file_size(error);
    if (error || file.path().filename().string().starts_with(kTemporary)) continue;
    ++entries;
    bytes += size;
  }
  std::string text = std::to_string(entries) + " kernel(s) of " + std::to_string(bytes >> 10) +
                     " KB in " + folder_.string();

  fs::path above = fs::absolute(folder_, error);
  while (!fs::exists(above, error) && above.has_relative_path()) above = above.parent_path();
  if (access((above / ".").c_str(), W_OK) != 0) return text + "; " + write_fault(errno);
  return fs::space(above, error).available == 0 ? text + "; " + write_fault(ENOSPC) : text;
}

}  // namespace rapt::cuda
