#include "moed/tests/server/fake_device.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "moed/kernels/core/status_macros.h"

namespace moed::test {
namespace {

using server::MemoryKind;
using server::Work;

using Step = std::function<absl::Status()>;

absl::Status LostError() { return absl::InternalError("an illegal memory access was encountered"); }

// All the memory that the device can reach.
class AddressSpace {
 public:
  std::byte* Allocate(MemoryKind kind, size_t bytes) {
    constexpr size_t kDirtyBytes = 1 << 20;
    void* memory = mmap(nullptr, bytes, kAccessible, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return nullptr;
    std::memset(memory, 0xA5, std::min(bytes, kDirtyBytes));
    const std::lock_guard lock(mutex_);
    blocks_[static_cast<std::byte*>(memory)] = {kind, bytes};
    Protect(PROT_NONE);
    return static_cast<std::byte*>(memory);
  }

  void Free(std::byte* memory) {
    const std::lock_guard lock(mutex_);
    munmap(memory, blocks_.extract(memory).mapped().bytes);
  }

  void Pin(std::span<std::byte> pages) {
    const std::lock_guard lock(mutex_);
    blocks_[pages.data()] = {MemoryKind::kPinned, pages.size()};
  }

  void Unpin(std::span<std::byte> pages) {
    const std::lock_guard lock(mutex_);
    blocks_.erase(pages.data());
  }

  // None unless all the bytes are in one allocation.
  std::optional<MemoryKind> KindOf(const void* memory, size_t bytes) {
    const auto* begin = static_cast<const std::byte*>(memory);
    const std::lock_guard lock(mutex_);
    for (const auto& [base, block] : blocks_) {
      if (begin >= base && begin + bytes <= base + block.bytes) return block.kind;
    }
    return std::nullopt;
  }

  absl::Status RunWithAccess(const std::vector<Step>& queue) {
    const std::lock_guard lock(mutex_);
    Protect(kAccessible);
    absl::Status status;
    for (const Step& step : queue) status.Update(step());
    Protect(PROT_NONE);
    return status;
  }

 private:
  static constexpr int kAccessible = PROT_READ | PROT_WRITE;

  struct Block {
    MemoryKind kind;
    size_t bytes;
  };

  void Protect(int access) {
    for (const auto& [base, block] : blocks_) {
      if (block.kind == MemoryKind::kDevice) mprotect(base, block.bytes, access);
    }
  }

  std::mutex mutex_;
  std::map<std::byte*, Block, std::less<>> blocks_;
};

class FakeGraph final : public server::Graph {
 public:
  FakeGraph(Work work, FakeControls& controls) : work_(std::move(work)), controls_(controls) {
    ++controls_.live_graphs;
  }
  ~FakeGraph() override { --controls_.live_graphs; }

  const Work& work() const { return work_; }

 private:
  Work work_;
  FakeControls& controls_;
};

class FakeStream final : public server::Stream {
 public:
  FakeStream(AddressSpace& memory, FakeControls& controls) : memory_(memory), controls_(controls) {}

  absl::Status Launch(const Work& work) override {
    if (controls_.refuse_launches) return absl::UnavailableError("the launch was refused");
    if (!Reaches(work.before) || !Reaches(work.after)) {
      return absl::InternalError("a move must be within device or pinned memory");
    }
    ++controls_.launches;
    for (const server::Move& move : work.before) {
      if (move.from != nullptr && memory_.KindOf(move.from, move.bytes) == MemoryKind::kPinned) {
        controls_.uploaded_bytes += move.bytes;
      }
    }
    queue_.emplace_back([this, work] { return server::RunOnHost(work, nullptr, status_word_); });
    return absl::OkStatus();
  }

  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    const std::optional<MemoryKind> target = memory_.KindOf(to, bytes);
    const std::optional<MemoryKind> source = memory_.KindOf(from, bytes);
    if (!source || (source == MemoryKind::kDevice) == (target == MemoryKind::kDevice)) {
      return absl::InternalError("a copy must be from pinned memory to the device, or back");
    }
    ++controls_.copies;
    (source == MemoryKind::kDevice ? controls_.downloaded_bytes : controls_.uploaded_bytes) +=
        bytes;
    queue_.emplace_back([=] {
      std::memcpy(to, from, bytes);
      return absl::OkStatus();
    });
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<server::Graph>> Capture(const Work& work) override {
    if (controls_.refuse_captures) return absl::InternalError("the capture was refused");
    return std::make_unique<FakeGraph>(work, controls_);
  }

  absl::Status Replay(const server::Graph& graph) override {
    return Launch(static_cast<const FakeGraph&>(graph).work());
  }

  absl::Status Wait() override {
    controls_.stalled.wait(true);
    const std::vector<Step> queue = std::exchange(queue_, {});
    if (controls_.lost) return LostError();
    return memory_.RunWithAccess(queue);
  }

  StatusWord status_word() const override { return status_word_; }

 private:
  bool Reaches(const server::Moves& moves) const {
    return std::ranges::all_of(moves, [&](const server::Move& move) {
      return memory_.KindOf(move.to, move.bytes) &&
             (move.from == nullptr || memory_.KindOf(move.from, move.bytes));
    });
  }

  AddressSpace& memory_;
  FakeControls& controls_;
  std::vector<Step> queue_;
  StatusWord status_word_ = 0;
};

class FakeBuffer final : public server::Memory {
 public:
  FakeBuffer(server::Device& device, std::span<std::byte> bytes) : device_(device), bytes_(bytes) {}
  ~FakeBuffer() override { device_.Free(MemoryKind::kDevice, bytes_.data()); }

  std::span<std::byte> bytes() const override { return bytes_; }
  bool on_host() const override { return false; }
  absl::StatusOr<server::Region> Export() override {
    return server::CudaIpcRegion{.ipc_handle = "fake", .size = bytes_.size()};
  }

 private:
  server::Device& device_;
  const std::span<std::byte> bytes_;
};

class FakeDevice final : public server::Device {
 public:
  explicit FakeDevice(FakeControls& controls) : controls_(controls) {}

  const server::DeviceInfo& info() const override { return info_; }
  void Activate() override {}

  absl::StatusOr<std::byte*> Allocate(MemoryKind kind, size_t bytes) override {
    if (controls_.lost) return LostError();
    std::byte* memory =
        bytes > controls_.largest_allocation ? nullptr : memory_.Allocate(kind, bytes);
    if (memory == nullptr) return absl::ResourceExhaustedError("memory: the device has no more");
    ++controls_.allocations;
    ++controls_.live_allocations;
    return memory;
  }

  void Free(MemoryKind, std::byte* memory) override {
    controls_.graphs_at_last_free = controls_.live_graphs.load();
    --controls_.live_allocations;
    memory_.Free(memory);
  }

  absl::StatusOr<std::unique_ptr<server::Stream>> NewStream() override {
    return std::make_unique<FakeStream>(memory_, controls_);
  }

  absl::StatusOr<uint64_t> FreeBytes() override { return controls_.free_bytes.load(); }

  absl::StatusOr<std::unique_ptr<server::Memory>> NewResident(size_t bytes) override {
    MOED_ASSIGN_OR_RETURN(std::byte* const memory, Allocate(MemoryKind::kDevice, bytes));
    return std::make_unique<FakeBuffer>(*this, std::span(memory, bytes));
  }

  absl::StatusOr<std::unique_ptr<server::Memory>> NewBuffer(size_t bytes) override {
    MOED_ASSIGN_OR_RETURN(std::byte* const memory, Allocate(MemoryKind::kDevice, bytes));
    MOED_RETURN_IF_ERROR(memory_.RunWithAccess({[=] {
      std::memset(memory, 0, bytes);
      return absl::OkStatus();
    }}));
    return std::make_unique<FakeBuffer>(*this, std::span(memory, bytes));
  }

  absl::StatusOr<std::unique_ptr<server::Memory>> OpenIpc(const server::CudaIpcRegion&) override {
    return absl::FailedPreconditionError("region.cuda_ipc: no other process has this device");
  }

  absl::Status Pin(std::span<std::byte> pages, bool) override {
    memory_.Pin(pages);
    return absl::OkStatus();
  }
  void Unpin(std::span<std::byte> pages) override { memory_.Unpin(pages); }

 private:
  FakeControls& controls_;
  AddressSpace memory_;
  const server::DeviceInfo info_{.kind = DeviceKind::kCuda,
                                 .name = "fake",
                                 .memory_bytes = uint64_t{8} << 30,
                                 .has_graphs = true};
};

}  // namespace

std::unique_ptr<server::Device> OpenFakeDevice(FakeControls& controls) {
  return std::make_unique<FakeDevice>(controls);
}

}  // namespace moed::test
