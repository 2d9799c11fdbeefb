#pragma once

#include <sys/types.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <unordered_map>

#include "absl/status/statusor.h"
#include "moed/server/runtime/base/job.h"
#include "moed/server/runtime/base/quota.h"
#include "moed/server/runtime/base/server_limits.h"
#include "moed/server/runtime/buffers/stale_ranges.h"
#include "moed/server/runtime/devices/device.h"

namespace moed::server {

struct BufferUse {
  uint64_t buffers = 0;
  uint64_t buffer_bytes = 0;
  uint64_t regions = 0;
  uint64_t region_bytes = 0;
  uint64_t expired_handles = 0;
};

struct Handle {
  std::string name;
  uint64_t size = 0;
  double lease_seconds = 0;
};

// What all the handles of one buffer share.
struct Storage {
  std::unique_ptr<Memory> memory;
  StaleRanges stale;
};

// A buffer while a call uses it. Its memory stays, whatever becomes of its handles.
class OpenBuffer {
 public:
  OpenBuffer(std::shared_ptr<Storage> storage, bool read_only)
      : storage_(std::move(storage)), read_only_(read_only) {
    storage_->memory->BeginUse();
  }
  OpenBuffer(OpenBuffer&&) = default;
  ~OpenBuffer() {
    if (storage_ != nullptr) storage_->memory->EndUse();
  }

  const Memory& memory() const { return *storage_->memory; }
  StaleRanges& stale() const { return storage_->stale; }
  bool read_only() const { return read_only_; }

 private:
  std::shared_ptr<Storage> storage_;
  bool read_only_;
};

// The handles that clients hold, with their leases and quotas. Safe from any thread.
class Buffers {
 public:
  using Lease = std::optional<double>;  // in seconds; by default, that of the limits
  using BeforeFree = std::function<void(std::span<const std::byte>)>;

  struct Exported {
    Handle handle;
    Region region;
  };

  Buffers(Device& device, const Limits& limits, BeforeFree before_free);
  ~Buffers();

  // If the device is full, it calls `make_room` and tries once more.
  absl::StatusOr<Handle> Create(uint64_t size, Lease lease, absl::FunctionRef<void()> make_room);
  absl::StatusOr<Exported> Export(const std::string& handle, Lease lease);
  // Shared memory must belong to `owner`.
  absl::StatusOr<Handle> Import(const Region& region, uid_t owner, bool read_only, Lease lease);
  absl::Status Delete(const std::string& handle);
  // Renews the lease.
  absl::StatusOr<OpenBuffer> Open(const std::string& handle);

  BufferUse use() const;

 private:
  struct Entry {
    std::shared_ptr<Storage> storage;
    bool read_only = false;
    double lease_seconds = 0;
    Clock::time_point expiry;
    Quota::Share count;
  };
  using Table = std::unordered_map<std::string, Entry>;

  absl::StatusOr<Entry> NewEntry(Quota& count, Lease lease);
  std::shared_ptr<Storage> Own(std::unique_ptr<Memory> memory, Quota::Share bytes);
  Handle Insert(Entry entry);
  absl::StatusOr<Entry> Renew(const std::string& handle);  // gives a copy without the count
  void ForgivePause(Clock::time_point now);                // needs the mutex
  void RemoveExpired();

  Device& device_;
  const double default_lease_seconds_;
  const BeforeFree before_free_;
  Quota buffers_;
  Quota buffer_bytes_;
  Quota regions_;
  Quota region_bytes_;

  mutable std::mutex mutex_;
  Table entries_;
  uint64_t expired_ = 0;
  Clock::time_point next_scan_ = Clock::time_point::max();  // for expired handles
  bool stopping_ = false;
  std::condition_variable changed_;
  std::thread reaper_;
};

}  // namespace moed::server
