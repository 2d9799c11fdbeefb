#pragma once

#include <cstddef>
#include <cstdint>
#include <ctime>
#include <span>
#include <string>

#include "absl/status/statusor.h"

namespace moed {

// A regular file that stays open, so that it is the same one for as long as it is read. Safe from
// any thread. An error starts with the path.
class File {
 public:
  static absl::StatusOr<File> Open(const std::string& path);
  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  const std::string& path() const { return path_; }
  uint64_t size() const { return size_; }  // when it was opened
  int descriptor() const { return descriptor_; }

  // Fills `bytes`. Unlike a mapping, which would kill the process, it reports a file that was cut.
  absl::Status ReadAt(uint64_t offset, std::span<std::byte> bytes) const;
  // Fails if the file has been written to since it was opened.
  absl::Status CheckUnchanged() const;

 private:
  File(std::string path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

  std::string path_;
  int descriptor_;
  uint64_t size_ = 0;
  std::timespec modified_ = {};
};

}  // namespace moed
