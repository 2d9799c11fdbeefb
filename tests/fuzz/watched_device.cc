#include "moed/tests/fuzz/watched_device.h"

#include <new>

namespace moed::fuzz {
namespace {

using server::MemoryKind;

std::span<std::byte> lane_block;
std::span<std::byte> first_buffer;

class HeapMemory final : public server::Memory {
 public:
  explicit HeapMemory(size_t bytes) : bytes_(new (kAlignment) std::byte[bytes](), bytes) {}
  ~HeapMemory() override { operator delete[](bytes_.data(), kAlignment); }

  std::span<std::byte> bytes() const override { return bytes_; }
  bool on_host() const override { return true; }

 private:
  static constexpr std::align_val_t kAlignment{server::kMemoryAlignment};

  const std::span<std::byte> bytes_;
};

class WatchedDevice final : public server::Device {
 public:
  absl::StatusOr<std::byte*> Allocate(MemoryKind kind, size_t bytes) override {
    absl::StatusOr<std::byte*> memory = cpu_->Allocate(kind, bytes);
    if (memory.ok() && lane_block.empty()) lane_block = {*memory, bytes};
    return memory;
  }

  absl::StatusOr<std::unique_ptr<server::Memory>> NewBuffer(size_t bytes) override {
    auto memory = std::make_unique<HeapMemory>(bytes);
    if (first_buffer.empty()) first_buffer = memory->bytes();
    return memory;
  }

  const server::DeviceInfo& info() const override { return cpu_->info(); }
  void Activate() override { cpu_->Activate(); }
  void Free(MemoryKind kind, std::byte* memory) override { cpu_->Free(kind, memory); }
  absl::StatusOr<std::unique_ptr<server::Stream>> NewStream() override { return cpu_->NewStream(); }
  absl::StatusOr<uint64_t> FreeBytes() override { return cpu_->FreeBytes(); }
  // On the heap, where ASan sees a read past the weights' end.
  absl::StatusOr<std::unique_ptr<server::Memory>> NewResident(size_t bytes) override {
    return std::make_unique<HeapMemory>(bytes);
  }
  absl::StatusOr<std::unique_ptr<server::Memory>> OpenIpc(
      const server::CudaIpcRegion& region) override {
    return cpu_->OpenIpc(region);
  }
  absl::Status Pin(std::span<std::byte> pages, bool writable) override {
    return cpu_->Pin(pages, writable);
  }
  void Unpin(std::span<std::byte> pages) override { cpu_->Unpin(pages); }

 private:
  const std::unique_ptr<server::Device> cpu_ = server::OpenCpuDevice(1);
};

}  // namespace

std::unique_ptr<server::Device> OpenWatchedDevice() { return std::make_unique<WatchedDevice>(); }
std::span<std::byte> LaneBlock() { return lane_block; }
std::span<std::byte> FirstBuffer() { return first_buffer; }

}  // namespace moed::fuzz
