#include "moed/models/read_file.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>

namespace moed {
namespace {

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

}  // namespace

absl::StatusOr<std::string> ReadFile(const std::string& path, std::optional<int> max_mib) {
  const std::unique_ptr<std::FILE, CloseFile> file(std::fopen(path.c_str(), "rb"));
  if (file == nullptr) return absl::ErrnoToStatus(errno, path);
  std::string content;
  std::array<char, 1 << 16> chunk;
  while (const size_t size = std::fread(chunk.data(), 1, chunk.size(), file.get())) {
    content.append(chunk.data(), size);
    if (max_mib.has_value() && content.size() > static_cast<size_t>(*max_mib) << 20) {
      return absl::InvalidArgumentError(path + ": is larger than " + std::to_string(*max_mib) +
                                        " MiB");
    }
  }
  if (std::ferror(file.get()) != 0) return absl::ErrnoToStatus(errno, path);
  return content;
}

}  // namespace moed
