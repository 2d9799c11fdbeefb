#include "moed/client/cpp/transport/mapping.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace moed::transport {
namespace {

// The Python client uses it too. An object so named is locked for as long as its maker lives.
constexpr char kNamePrefix[] = "/moed-shared-";

void RemoveOrphans() {
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator("/dev/shm", unreadable)) {
    const std::string name = absl::StrCat("/", entry.path().filename().string());
    if (!name.starts_with(kNamePrefix)) continue;
    const int file = shm_open(name.c_str(), O_RDONLY | O_NONBLOCK, 0);
    if (file < 0) continue;
    // An empty one may be so new that its maker has yet to lock it.
    if (lseek(file, 0, SEEK_END) > 0 && flock(file, LOCK_EX | LOCK_NB) == 0)
      shm_unlink(name.c_str());
    close(file);
  }
}

absl::Status SharedMemoryError(int error, const std::string& name) {
  const absl::Status status = absl::ErrnoToStatus(error, "shared memory " + name);
  // The other codes, such as NOT_FOUND, would be taken for a server's answer.
  return absl::IsResourceExhausted(status) ? status
                                           : absl::FailedPreconditionError(status.message());
}

absl::StatusOr<Mapping> MapFile(int file, const std::string& name, size_t offset, size_t size) {
  const size_t lead = offset % sysconf(_SC_PAGESIZE);
  const size_t length = lead + size;
  void* const base = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file,
                          static_cast<off_t>(offset - lead));
  if (base == MAP_FAILED) return SharedMemoryError(errno, name);
  return Mapping{{static_cast<std::byte*>(base) + lead, [=](std::byte*) { munmap(base, length); }}};
}

}  // namespace

absl::StatusOr<Mapping> MapSharedMemory(const std::string& name, size_t offset, size_t size) {
  const int file = shm_open(name.c_str(), O_RDWR, 0);
  if (file < 0) return SharedMemoryError(errno, name);
  const absl::Cleanup closer = [file] { close(file); };
  struct stat object = {};
  if (fstat(file, &object) != 0) return SharedMemoryError(errno, name);
  const auto available = static_cast<size_t>(object.st_size);
  if (offset > available || size > available - offset) {
    return absl::FailedPreconditionError(absl::StrCat("shared memory ", name, ": has ", available,
                                                      " bytes, expected ", size, " at ", offset));
  }
  return MapFile(file, name, offset, size);
}

std::string NewSharedMemoryName() {
  std::random_device random;
  return absl::StrFormat("%s%08x%08x%08x%08x", kNamePrefix, random(), random(), random(), random());
}

absl::StatusOr<Mapping> CreateSharedMemory(const std::string& name, size_t size) {
  RemoveOrphans();
  const int file = shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR);
  if (file < 0) return SharedMemoryError(errno, name);
  const absl::Cleanup closer = [file] { close(file); };
  // The lock lasts as long as the mapping.
  if (flock(file, LOCK_SH) != 0) return SharedMemoryError(errno, name);
  // Unlike ftruncate, this fails now where /dev/shm is too small, not later with SIGBUS.
  int error = EINTR;
  while (error == EINTR) error = posix_fallocate(file, 0, static_cast<off_t>(size));
  if (error != 0) return SharedMemoryError(error, name);
  return MapFile(file, name, 0, size);
}

}  // namespace moed::transport
