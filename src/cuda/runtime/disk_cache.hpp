// Keeps compiled kernels between processes.
//
// An entry is one file: a checksum of its key and value, then the value. It is written under a
// unique name and renamed into place, so any number of processes can share a folder without locks,
// which some cluster file systems lack. Whatever goes wrong, the result is a miss.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace rapt::cuda {

class DiskCache {
 public:
  /// Entries go in a folder under `root` that only this user can open, since they are code that
  /// will be run. With an empty root nothing is kept.
  explicit DiskCache(const std::filesystem::path& root = default_root());

  /// RAPT_CACHE_DIR, else $XDG_CACHE_HOME/rapt, else ~/.cache/rapt, else empty.
  static std::filesystem::path default_root();

  [[nodiscard]] std::optional<std::string> find(std::string_view key) const;
  /// Returns what kept it from storing the entry, with the remedy.
  std::optional<std::string> store(std::string_view key, std::string_view value) const;

  /// The folder and what it holds, or why it cannot be used. It creates nothing.
  [[nodiscard]] std::string describe() const;

 private:
  [[nodiscard]] bool is_private() const;
  [[nodiscard]] std::optional<std::string> folder_fault() const;
  [[nodiscard]] std::string write_fault(int error) const;

  std::filesystem::path folder_;
};

}  // namespace rapt::cuda
