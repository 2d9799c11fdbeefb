// All that the server needs from a processor: memory, streams and graphs. No method names an op.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "moed/kernels/core/context.h"
#include "moed/server/runtime/devices/memory.h"
#include "moed/server/runtime/devices/move.h"

namespace moed::server {

constexpr size_t kMemoryAlignment = 256;

enum class MemoryKind : uint8_t {
  kDevice,
  kPinned,  // host memory that kernels reach at the same address
};

struct DeviceInfo {
  DeviceKind kind = DeviceKind::kCpu;
  std::string name;  // as --device takes it
  std::string description;
  std::string uuid;
  uint64_t memory_bytes = 0;
  uint64_t buffer_granularity = 1;  // a buffer takes a multiple of this
  bool shares_host_memory = false;  // kernels can use any host pointer, and the host any of theirs
  bool has_graphs = false;
};

// One op's launches, holding their arguments by value. The stream supplies the rest of the context.
using Kernels = std::function<absl::Status(Context)>;

using Moves = absl::InlinedVector<Move, kMaxMoves>;

// What a call does on the device, in one launch or graph.
struct Work {
  Moves before;
  Kernels kernels;
  Moves after;  // skipped after a fault, which may have left outputs unwritten
};

// Recorded work, with its addresses baked in.
class Graph {
 public:
  virtual ~Graph() = default;
};

// Runs things in order. They may still be running when a method returns. One thread at a time.
class Stream {
 public:
  virtual ~Stream() = default;

  // Wait must come between one launch or replay and the next.
  virtual absl::Status Launch(const Work& work) = 0;
  // Records the work without running it. The stream stays usable after a failure.
  virtual absl::StatusOr<std::unique_ptr<Graph>> Capture(const Work& work) = 0;
  virtual absl::Status Replay(const Graph& graph) = 0;
  // From pinned to device memory, or from device to any host memory.
  virtual absl::Status Copy(void* to, const void* from, size_t bytes) = 0;
  // Returns when everything earlier is complete. A failure means that the device is lost for good.
  virtual absl::Status Wait() = 0;
  // Of the last work, after Wait.
  virtual StatusWord status_word() const = 0;
};

// Safe from any thread. It must outlive its memory, streams and graphs.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  // A thread calls this before it uses the device or anything made by it.
  virtual void Activate() = 0;
  // Aligned to kMemoryAlignment. RESOURCE_EXHAUSTED when there is no room.
  virtual absl::StatusOr<std::byte*> Allocate(MemoryKind kind, size_t bytes) = 0;
  virtual void Free(MemoryKind kind, std::byte* memory) = 0;
  virtual absl::StatusOr<std::unique_ptr<Stream>> NewStream() = 0;
  // What could be allocated now.
  virtual absl::StatusOr<uint64_t> FreeBytes() = 0;

  // Device memory for weights, which may be most of what there is. Its content is undefined.
  virtual absl::StatusOr<std::unique_ptr<Memory>> NewResident(size_t bytes) = 0;
  // Zeroed device memory, which can be exported without showing anything else.
  virtual absl::StatusOr<std::unique_ptr<Memory>> NewBuffer(size_t bytes) = 0;
  virtual absl::StatusOr<std::unique_ptr<Memory>> OpenIpc(const CudaIpcRegion& region) = 0;
  // Makes whole pages of the host's like kPinned memory, until Unpin.
  virtual absl::Status Pin(std::span<std::byte> pages, bool writable) = 0;
  virtual void Unpin(std::span<std::byte> pages) = 0;
};

// `threads` is as in ThreadPool.
std::unique_ptr<Device> OpenCpuDevice(int threads);

// Does the work with the CPU kernels, and sets `status_word`. `threads` may be null.
absl::Status RunOnHost(const Work& work, ThreadPool* threads, StatusWord& status_word);

// Whether the process has been given a GPU, whatever CUDA makes of it.
bool HasDeviceFile();

// NOT_FOUND when there is no such GPU. Any other error is that of one which cannot be used.
absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int index);

}  // namespace moed::server
