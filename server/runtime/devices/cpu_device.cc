// The CPU as a device. Its streams finish each piece of work before they return.
#include <glob.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/kernels/core/thread_pool.h"
#include "moed/server/runtime/devices/device.h"
#include "moed/server/runtime/devices/host_memory.h"
#include "moed/server/runtime/devices/shared_memory.h"

namespace moed::server {
namespace {

absl::Status NoGraphs() { return absl::UnimplementedError("the CPU device has no graphs"); }

absl::Status CannotAllocate(size_t bytes) {
  return absl::ResourceExhaustedError(absl::StrCat("memory: cannot allocate ", bytes, " bytes"));
}

class ResidentPages final : public Memory {
 public:
  explicit ResidentPages(std::span<std::byte> pages) : pages_(pages) {}
  ~ResidentPages() override { munmap(pages_.data(), pages_.size()); }

  std::span<std::byte> bytes() const override { return pages_; }
  bool on_host() const override { return true; }

 private:
  const std::span<std::byte> pages_;
};

void AddCounts(const Move& move) {
  auto* const to = reinterpret_cast<int64_t*>(move.to);
  const auto* const from = reinterpret_cast<const int64_t*>(move.from);
  for (size_t i = 0; i < move.bytes / sizeof(int64_t); ++i) std::atomic_ref(to[i]) += from[i];
}

void MakeMoves(const Moves& moves) {
  for (const Move& move : moves) {
    if (move.adds) {
      AddCounts(move);
    } else if (move.from == nullptr) {
      std::memset(move.to, 0, move.bytes);
    } else {
      std::memcpy(move.to, move.from, move.bytes);
    }
  }
}

class CpuStream final : public Stream {
 public:
  explicit CpuStream(ThreadPool& threads) : threads_(threads) {}

  absl::Status Launch(const Work& work) override {
    return RunOnHost(work, &threads_, status_word_);
  }
  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    std::memcpy(to, from, bytes);
    return absl::OkStatus();
  }
  absl::StatusOr<std::unique_ptr<Graph>> Capture(const Work&) override { return NoGraphs(); }
  absl::Status Replay(const Graph&) override { return NoGraphs(); }
  absl::Status Wait() override { return absl::OkStatus(); }
  StatusWord status_word() const override { return status_word_; }

 private:
  ThreadPool& threads_;
  StatusWord status_word_ = 0;
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : threads_(threads) {
    info_.name = "cpu";
    info_.description =
        absl::StrCat("CPU, ", threads_.threads(), threads_.threads() == 1 ? " thread" : " threads");
    info_.memory_bytes = ReadHostMemory().total_bytes;
    info_.shares_host_memory = true;
  }

  const DeviceInfo& info() const override { return info_; }
  void Activate() override {}

  absl::StatusOr<std::byte*> Allocate(MemoryKind, size_t bytes) override {
    void* memory = std::aligned_alloc(kMemoryAlignment, RoundUp(bytes, kMemoryAlignment));
    if (memory == nullptr) return CannotAllocate(bytes);
    return static_cast<std::byte*>(memory);
  }
  void Free(MemoryKind, std::byte* memory) override { std::free(memory); }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override {
    return std::make_unique<CpuStream>(threads_);
  }

  absl::StatusOr<uint64_t> FreeBytes() override { return ReadHostMemory().free_bytes; }

  absl::StatusOr<std::unique_ptr<Memory>> NewResident(size_t bytes) override {
    void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return CannotAllocate(bytes);
    // Kernels read all the weights in order, and would miss the TLB every 4 KiB without huge pages.
    // Linux may ignore the advice.
    madvise(pages, bytes, MADV_HUGEPAGE);
    return std::make_unique<ResidentPages>(std::span(static_cast<std::byte*>(pages), bytes));
  }

  absl::StatusOr<std::unique_ptr<Memory>> NewBuffer(size_t bytes) override {
    return NewHostBuffer(bytes);
  }
  absl::StatusOr<std::unique_ptr<Memory>> OpenIpc(const CudaIpcRegion&) override {
    return absl::FailedPreconditionError("region.cuda_ipc: this server runs on the CPU");
  }
  absl::Status Pin(std::span<std::byte>, bool) override { return absl::OkStatus(); }
  void Unpin(std::span<std::byte>) override {}

 private:
  ThreadPool threads_;
  DeviceInfo info_;
};

}  // namespace

absl::Status RunOnHost(const Work& work, ThreadPool* threads, StatusWord& status_word) {
  status_word = 0;
  MakeMoves(work.before);
  MOED_RETURN_IF_ERROR(
      work.kernels({.device = DeviceKind::kCpu, .threads = threads, .status = &status_word}));
  if (status_word == 0) MakeMoves(work.after);
  return absl::OkStatus();
}

std::unique_ptr<Device> OpenCpuDevice(int threads) { return std::make_unique<CpuDevice>(threads); }

bool HasDeviceFile() {
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (*visible == '\0' || *visible == '-')) return false;
  glob_t found{};
  const bool any = glob("/dev/nvidia[0-9]*", 0, nullptr, &found) == 0;
  globfree(&found);
  return any;
}

#if !MOED_WITH_CUDA
absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int /*index*/) {
  if (!HasDeviceFile()) return absl::NotFoundError("no GPU: this build has no CUDA support");
  return absl::FailedPreconditionError(
      "there is a GPU in /dev, but this build has no CUDA support");
}
#endif

}  // namespace moed::server
