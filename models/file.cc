#include "moed/models/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"

namespace moed {

absl::StatusOr<File> File::Open(const std::string& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  File file(path, open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts = {};
  if (file.descriptor_ < 0 || fstat(file.descriptor_, &facts) != 0) {
    return absl::ErrnoToStatus(errno, path);
  }
  if (!S_ISREG(facts.st_mode)) return absl::InvalidArgumentError(path + ": is not a regular file");
  file.size_ = facts.st_size;
  file.modified_ = facts.st_mtim;
  return file;
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      size_(other.size_),
      modified_(other.modified_) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status File::ReadAt(uint64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        pread(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return absl::ErrnoToStatus(errno, path_);
    if (count == 0) {
      return absl::DataLossError(absl::StrCat(path_, ": was cut short while it was read: byte ",
                                              offset, " of ", size_, " is gone"));
    }
    offset += count;
    bytes = bytes.subspan(count);
  }
  return absl::OkStatus();
}

absl::Status File::CheckUnchanged() const {
  struct stat facts = {};
  if (fstat(descriptor_, &facts) != 0) return absl::ErrnoToStatus(errno, path_);
  const bool unchanged = static_cast<uint64_t>(facts.st_size) == size_ &&
                         facts.st_mtim.tv_sec == modified_.tv_sec &&
                         facts.st_mtim.tv_nsec == modified_.tv_nsec;
  return unchanged ? absl::OkStatus() : absl::DataLossError(path_ + ": changed while it was read");
}

}  // namespace moed
