#include "cuda/runtime/disk_cache.hpp"

#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "support.hpp"

namespace rapt::cuda {
namespace {

namespace fs = std::filesystem;
using testing::ExitedWithCode;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

/// Holds every byte value, newlines and zeros among them.
std::string binary_value() {
  std::string value(100000, '\0');
  for (std::size_t index = 0; index < value.size(); ++index) {
    value[index] = static_cast<char>(index * 7);
  }
  return value;
}

class Cache : public testing::Test {
 protected:
  TemporaryFolder root;
  DiskCache cache{root.path() / "not/yet/there"};
  std::string value = binary_value();
};

TEST_F(Cache, ReturnsWhatWasStoredUnderThatKeyOnly) {
  EXPECT_EQ(cache.find("key"), std::nullopt);
  cache.store("key", value);
  EXPECT_EQ(cache.find("key"), value);
  EXPECT_EQ(cache.find("other"), std::nullopt);
  EXPECT_THAT(root.files(), SizeIs(1));
}

TEST_F(Cache, TruncatedEntryIsAMissAndIsReplaced) {
  for (const std::uintmax_t size : {0, 5, 21, 99999}) {
    cache.store("key", value);
    ASSERT_EQ(cache.find("key"), value);
    fs::resize_file(root.files().at(0), size);
    EXPECT_EQ(cache.find("key"), std::nullopt) << size;
  }
}

TEST_F(Cache, ChangedByteIsAMiss) {
  cache.store("key", std::string(1000, 'a'));
  std::fstream(root.files().at(0)).seekp(500).put('b');
  EXPECT_EQ(cache.find("key"), std::nullopt);
}

TEST_F(Cache, EntryOfAnotherKeyIsAMiss) {
  cache.store("key", value);
  const fs::path entry = root.files().at(0);
  fs::remove(entry);
  cache.store("other", value);
  fs::rename(root.files().at(0), entry);
  EXPECT_EQ(cache.find("key"), std::nullopt);
}

TEST_F(Cache, FolderIsPrivateOrUnused) {
  cache.store("key", value);
  const fs::path folder = root.files().at(0).parent_path();
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);

  fs::permissions(folder, fs::perms::all);
  cache.store("other", value);
  EXPECT_EQ(cache.find("key"), std::nullopt);
  EXPECT_THAT(root.files(), SizeIs(1));
}

TEST_F(Cache, FolderThatIsALinkIsUnused) {
  cache.store("key", value);
  const fs::path folder = root.files().at(0).parent_path();
  fs::rename(folder, root.path() / "elsewhere");
  fs::create_directory_symlink(root.path() / "elsewhere", folder);
  EXPECT_EQ(cache.find("key"), std::nullopt);
  EXPECT_THAT(cache.describe(), HasSubstr("only this user"));
}

TEST_F(Cache, EntryOrFolderOfAnotherUserIsUnused) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can give a file away";
  cache.store("key", value);
  const fs::path entry = root.files().at(0);
  for (const fs::path& path : {entry, entry.parent_path()}) {
    ASSERT_EQ(chown(path.c_str(), kNobody, 0), 0);
    EXPECT_EQ(cache.find("key"), std::nullopt) << path;
    ASSERT_EQ(chown(path.c_str(), 0, 0), 0);
    EXPECT_EQ(cache.find("key"), value) << path;
  }
}

TEST_F(Cache, EntryThatIsNoFileIsAMiss) {
  cache.store("key", value);
  const fs::path entry = root.files().at(0);
  fs::remove(entry);
  ASSERT_EQ(mkfifo(entry.c_str(), S_IRWXU), 0);
  EXPECT_EQ(cache.find("key"), std::nullopt);
  EXPECT_EQ(cache.store("key", value), std::nullopt);
  EXPECT_EQ(cache.find("key"), value);
}

TEST_F(Cache, ReadOnlyFolderStillServes) {
  cache.store("key", value);
  const fs::path folder = root.files().at(0).parent_path();
  fs::permissions(folder, fs::perms::owner_read | fs::perms::owner_exec);
  cache.store("other", value);
  EXPECT_EQ(cache.find("key"), value);
  EXPECT_EQ(cache.find("other").has_value(), geteuid() == 0);  // Root ignores permissions.
  fs::permissions(folder, fs::perms::owner_all);
}

TEST_F(Cache, UnusableRootKeepsNothing) {
  for (const char* path : {"", "/dev/null/rapt"}) {
    const DiskCache nowhere(path);
    EXPECT_THAT(nowhere.store("key", value), testing::Optional(HasSubstr("set RAPT_CACHE_DIR")));
    EXPECT_EQ(nowhere.find("key"), std::nullopt) << path;
  }
}

TEST_F(Cache, FullDiskLeavesNothingBehind) {
  const auto store_on_full_disk = [&] {
    const rlimit limit{.rlim_cur = 1000, .rlim_max = 1000};
    setrlimit(RLIMIT_FSIZE, &limit);
    cache.store("key", value);
    std::_Exit(0);
  };
  EXPECT_EXIT(store_on_full_disk(), ExitedWithCode(0), "");
  EXPECT_THAT(root.files(), IsEmpty());
}

TEST_F(Cache, RacingProcessesSeeWholeEntriesEvenIfOneIsKilled) {
  std::array<pid_t, 16> writers{};
  for (pid_t& writer : writers) {
    writer = fork();
    ASSERT_GE(writer, 0);
    if (writer != 0) continue;
    const bool until_killed = &writer == writers.data();
    for (int round = 0; round < 10 || until_killed; ++round) {
      cache.store("key", value);
      if (cache.find("key") != value) std::_Exit(1);
    }
    std::_Exit(0);
  }
  kill(writers[0], SIGKILL);
  for (const pid_t writer : writers) {
    int status = 0;
    waitpid(writer, &status, 0);
    EXPECT_EQ(status, writer == writers[0] ? SIGKILL : 0);
  }
  EXPECT_EQ(cache.find("key"), value);
}

TEST(CacheRoot, FollowsTheEnvironment) {
  setenv("HOME", "/home/user", 1);
  setenv("XDG_CACHE_HOME", "", 1);
  unsetenv("RAPT_CACHE_DIR");
  EXPECT_EQ(DiskCache::default_root(), "/home/user/.cache/rapt");
  setenv("XDG_CACHE_HOME", "/xdg", 1);
  EXPECT_EQ(DiskCache::default_root(), "/xdg/rapt");
  setenv("RAPT_CACHE_DIR", "/chosen", 1);
  EXPECT_EQ(DiskCache::default_root(), "/chosen/");
}

}  // namespace
}  // namespace rapt::cuda
