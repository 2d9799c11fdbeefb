#include "moed/server/runtime/devices/shared_memory.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <chrono>
#include <climits>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/runtime/base/file_descriptor.h"
#include "moed/server/runtime/base/random_name.h"
#include "moed/server/runtime/devices/bus_guard.h"

namespace moed::server {
namespace {

constexpr const char* kBufferPrefix = "/moed-buffer-";
constexpr int kReadWrite = PROT_READ | PROT_WRITE;

// O_NONBLOCK keeps this from hanging if the name turns out to be a FIFO.
FileDescriptor OpenObject(const std::string& name, int flags) {
  return FileDescriptor(shm_open(name.c_str(), flags | O_NONBLOCK, S_IRUSR | S_IWUSR));
}

class Mapping {
 public:
  // Without a file, the pages are private zeros.
  static absl::StatusOr<Mapping> Create(size_t bytes, int access, int file = -1, off_t offset = 0) {
    void* pages = mmap(nullptr, bytes, access, file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED,
                       file, offset);
    if (pages != MAP_FAILED) return Mapping({static_cast<std::byte*>(pages), bytes});
    return absl::ResourceExhaustedError(
        absl::StrCat("memory: cannot map ", bytes, " bytes: ", LastSystemError()));
  }
  Mapping(Mapping&& other) noexcept : pages_(std::exchange(other.pages_, {})) {}
  ~Mapping() {
    if (!pages_.empty()) munmap(pages_.data(), pages_.size());
  }

  std::span<std::byte> pages() const { return pages_; }

 private:
  explicit Mapping(std::span<std::byte> pages) : pages_(pages) {}

  std::span<std::byte> pages_;
};

// A buffer starts as private memory. It moves to /dev/shm, which containers keep small, only when
// it is exported.
class HostBuffer final : public Memory {
 public:
  explicit HostBuffer(Mapping mapping) : mapping_(std::move(mapping)), guard_(mapping_.pages()) {}
  ~HostBuffer() override {
    if (!name_.empty()) shm_unlink(name_.c_str());
  }

  std::span<std::byte> bytes() const override { return mapping_.pages(); }
  bool on_host() const override { return true; }
  bool intact() const override { return !guard_.tripped(); }

  absl::StatusOr<Region> Export() override {
    constexpr std::chrono::seconds kPatience(10);
    std::unique_lock lock(mutex_);
    if (!unused_.wait_for(lock, kPatience, [&] { return users_ == 0 || !name_.empty(); })) {
      return absl::AbortedError("handle: its first export needs a moment when no call uses it");
    }
    if (name_.empty()) MOED_RETURN_IF_ERROR(MoveToSharedMemory());
    return SharedMemoryRegion{name_, 0, bytes().size()};
  }

  void BeginUse() override {
    const std::lock_guard lock(mutex_);
    ++users_;
  }
  void EndUse() override {
    const std::lock_guard lock(mutex_);
    if (--users_ == 0) unused_.notify_all();
  }

 private:
  absl::Status MoveToSharedMemory() {
    std::string name = kBufferPrefix + RandomName(16);
    const FileDescriptor file = OpenObject(name, O_RDWR | O_CREAT | O_EXCL);
    // The lock lasts as long as the mapping, and tells RemoveOrphanedBuffers that we are alive.
    struct stat object = {};
    const bool locked = file && flock(file.get(), LOCK_SH) == 0 && fstat(file.get(), &object) == 0;
    if (locked && object.st_nlink == 0) {
      return absl::AbortedError("handle: a server that was starting removed its new object");
    }
    if (locked && WriteTo(file.get()) &&
        mmap(bytes().data(), bytes().size(), kReadWrite, MAP_SHARED | MAP_FIXED, file.get(), 0) !=
            MAP_FAILED) {
      name_ = std::move(name);
      return absl::OkStatus();
    }
    const std::string cause = LastSystemError();
    if (file) shm_unlink(name.c_str());
    return absl::ResourceExhaustedError(
        absl::StrCat("memory: cannot put ", bytes().size(), " bytes in /dev/shm: ", cause));
  }

  bool WriteTo(int file) const {
    for (std::span<const std::byte> rest = bytes(); !rest.empty();) {
      const ssize_t written = write(file, rest.data(), rest.size());
      if (written <= 0) return false;
      rest = rest.subspan(written);
    }
    return true;
  }

  const Mapping mapping_;
  BusGuard guard_;
  std::mutex mutex_;
  std::condition_variable unused_;
  int users_ = 0;
  std::string name_;
};

class ClientRegion final : public Memory {
 public:
  // The mapping ends where the region does.
  ClientRegion(FileDescriptor file, Mapping mapping, Origin origin, size_t size, Device& device)
      : file_(std::move(file)),
        mapping_(std::move(mapping)),
        guard_(mapping_.pages()),
        origin_(origin),
        size_(size),
        device_(device) {}
  ~ClientRegion() override {
    if (pinned_) device_.Unpin(mapping_.pages());
  }

  absl::Status Pin(bool writable) {
    MOED_RETURN_IF_ERROR(device_.Pin(mapping_.pages(), writable));
    pinned_ = true;
    return absl::OkStatus();
  }

  std::span<std::byte> bytes() const override { return mapping_.pages().last(size_); }
  bool on_host() const override { return true; }
  Origin origin() const override { return origin_; }

  // A GPU keeps the pages that were pinned, so only the file's size shows that they are gone.
  bool intact() const override {
    struct stat file = {};
    if (fstat(file_.get(), &file) != 0 || !FitsIn(origin_.position, size_, file.st_size)) {
      shrunk_ = true;
    }
    return !shrunk_ && !guard_.tripped();
  }

 private:
  const FileDescriptor file_;
  const Mapping mapping_;
  BusGuard guard_;
  const Origin origin_;
  const size_t size_;
  Device& device_;
  bool pinned_ = false;
  mutable std::atomic<bool> shrunk_ = false;
};

absl::Status NameError(absl::StatusCode code, const std::string& name, const std::string& what) {
  return {code, absl::StrCat("region.shared_memory.name: \"",
                             absl::CHexEscape(name.substr(0, NAME_MAX)), "\" ", what)};
}

absl::Status CheckObjectName(const std::string& name) {
  if (name.size() < 2 || name.size() > NAME_MAX || name.rfind('/') != 0 ||
      name.find('\0') != std::string::npos || name == "/." || name == "/..") {
    return NameError(absl::StatusCode::kInvalidArgument, name,
                     "is not a name such as \"/tokens\", with no other slash");
  }
  if (!name.starts_with(kBufferPrefix)) return absl::OkStatus();
  return NameError(absl::StatusCode::kPermissionDenied, name,
                   "is a server's own buffer; use its handle");
}

absl::StatusOr<struct stat> CheckObject(const FileDescriptor& file,
                                        const SharedMemoryRegion& region, uid_t owner) {
  struct stat object = {};
  if (!file || fstat(file.get(), &object) != 0) {
    const absl::StatusCode code = errno == ENOENT   ? absl::StatusCode::kNotFound
                                  : errno == EMFILE ? absl::StatusCode::kResourceExhausted
                                                    : absl::StatusCode::kPermissionDenied;
    return NameError(code, region.name, "cannot be opened by the server: " + LastSystemError());
  }
  if (!S_ISREG(object.st_mode) || object.st_uid != owner || object.st_nlink > 1) {
    return NameError(absl::StatusCode::kPermissionDenied, region.name,
                     absl::StrCat("is not shared memory of user ", owner, " with no other name"));
  }
  if (FitsIn(region.offset, region.size, object.st_size)) return object;
  return absl::InvalidArgumentError(absl::StrCat("region.shared_memory.size: ", region.size,
                                                 " bytes at offset ", region.offset,
                                                 " pass the object's end at ", object.st_size));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Memory>> NewHostBuffer(size_t bytes) {
  MOED_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Create(bytes, kReadWrite));
  return std::make_unique<HostBuffer>(std::move(mapping));
}

absl::StatusOr<std::unique_ptr<Memory>> MapSharedMemory(const SharedMemoryRegion& region,
                                                        uid_t owner, bool read_only,
                                                        Device& device) {
  MOED_RETURN_IF_ERROR(CheckObjectName(region.name));
  // Not every GPU can pin read-only pages, so those are the last resort.
  FileDescriptor for_writing = OpenObject(region.name, O_RDWR);
  const bool writable = for_writing || !read_only;
  FileDescriptor file = writable ? std::move(for_writing) : OpenObject(region.name, O_RDONLY);
  MOED_ASSIGN_OR_RETURN(const struct stat object, CheckObject(file, region, owner));
  const uint64_t lead = region.offset % sysconf(_SC_PAGESIZE);
  MOED_ASSIGN_OR_RETURN(Mapping mapping,
                        Mapping::Create(lead + region.size, writable ? kReadWrite : PROT_READ,
                                        file.get(), static_cast<off_t>(region.offset - lead)));
  auto memory = std::make_unique<ClientRegion>(std::move(file), std::move(mapping),
                                               Memory::Origin{object.st_ino, region.offset},
                                               region.size, device);
  MOED_RETURN_IF_ERROR(memory->Pin(writable));
  return memory;
}

void RemoveOrphanedBuffers() {
  DIR* const folder = opendir("/dev/shm");
  if (folder == nullptr) return;
  const absl::Cleanup closer = [folder] { closedir(folder); };
  while (const dirent* entry = readdir(folder)) {
    const std::string name = absl::StrCat("/", entry->d_name);
    // Our clients lock theirs in the same way, but only after they have made it.
    const bool is_clients = name.starts_with("/moed-shared-");
    if (!name.starts_with(kBufferPrefix) && !is_clients) continue;
    const FileDescriptor file = OpenObject(name, O_RDONLY);
    struct stat object = {};
    if (file && fstat(file.get(), &object) == 0 && object.st_uid == geteuid() &&
        (!is_clients || object.st_size > 0) && flock(file.get(), LOCK_EX | LOCK_NB) == 0) {
      shm_unlink(name.c_str());
    }
  }
}

}  // namespace moed::server
