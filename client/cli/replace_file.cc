#include "moed/client/cli/replace_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <optional>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace moed::cli {
namespace {

namespace fs = std::filesystem;

bool WriteAll(int file, const std::vector<std::string_view>& pieces) {
  for (std::string_view rest : pieces) {
    while (!rest.empty()) {
      const ssize_t written = write(file, rest.data(), rest.size());
      if (written < 0 && errno != EINTR) return false;
      if (written > 0) rest.remove_prefix(written);
    }
  }
  return true;
}

absl::Status LastError(const std::string& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, path + ": cannot write");
}

absl::Status WriteInPlace(const std::string& path, const std::vector<std::string_view>& pieces) {
  const int file = open(path.c_str(), O_WRONLY | O_TRUNC | O_CLOEXEC);
  if (file < 0) return LastError(path);
  const absl::Cleanup closer = [file] { close(file); };
  return WriteAll(file, pieces) ? absl::OkStatus() : LastError(path);
}

// Where a path leads, which need not exist yet.
struct Target {
  fs::path file;
  std::optional<int> descriptor;  // of this process, if a link of /proc/self/fd is on the way
};

Target FollowLinks(const std::string& path) {
  constexpr int kMaxLinks = 40;  // as in Linux
  std::error_code ignored;       // opening the file reports it
  fs::path file = fs::absolute(path, ignored);
  for (int links = 0; links < kMaxLinks && fs::is_symlink(file, ignored); ++links) {
    int descriptor = -1;
    if (fs::equivalent(file.parent_path(), "/proc/self/fd", ignored) &&
        absl::SimpleAtoi(file.filename().string(), &descriptor)) {
      return {file, descriptor};
    }
    file = file.parent_path() / fs::read_symlink(file, ignored);
  }
  return {file, std::nullopt};
}

}  // namespace

absl::Status ReplaceFile(const std::string& path, const std::vector<std::string_view>& pieces) {
  const auto [target, descriptor] = FollowLinks(path);
  // Opening it anew would lose its position, so that `>>` would not append.
  if (descriptor) return WriteAll(*descriptor, pieces) ? absl::OkStatus() : LastError(path);
  struct stat existing = {};
  const bool exists = stat(path.c_str(), &existing) == 0;
  if (!exists && errno != ENOENT) return LastError(path);
  if (exists && !S_ISREG(existing.st_mode)) return WriteInPlace(path, pieces);
  if (exists && access(path.c_str(), W_OK) != 0) return LastError(path);

  // In the target's folder, because a rename is atomic only within one file system.
  const fs::path draft =
      target.parent_path() / absl::StrCat(".moectl-", absl::Hex(std::random_device()()));
  const int file = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0) {
    const bool is_closed_folder = errno == EACCES || errno == EROFS;
    return exists && is_closed_folder ? WriteInPlace(path, pieces) : LastError(path);
  }
  const absl::Cleanup remover = [&] {
    close(file);
    unlink(draft.c_str());
  };
  if (exists) fchmod(file, existing.st_mode & 0777);
  if (!WriteAll(file, pieces) || fsync(file) != 0) return LastError(path);
  if (std::rename(draft.c_str(), target.c_str()) == 0) return absl::OkStatus();
  // A bind-mounted file, or another user's in a sticky folder.
  const bool is_fixed = errno == EBUSY || errno == EXDEV || errno == EPERM;
  return is_fixed ? WriteInPlace(path, pieces) : LastError(path);
}

bool IsStandardOutput(const std::string& path) {
  struct stat file = {};
  struct stat output = {};
  return stat(path.c_str(), &file) == 0 && fstat(STDOUT_FILENO, &output) == 0 &&
         file.st_dev == output.st_dev && file.st_ino == output.st_ino;
}

}  // namespace moed::cli
