#include "moed/server/runtime/buffers/buffers.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/runtime/base/random_name.h"
#include "moed/server/runtime/devices/shared_memory.h"

namespace moed::server {
namespace {

constexpr size_t kHandleBytes = 16;
// While there are handles, the thread that removes expired ones wakes this often. If it wakes much
// later, the server was paused.
constexpr std::chrono::milliseconds kTick(100);

// A handle is a secret, so no message repeats one.
absl::Status UnknownHandle() {
  return absl::NotFoundError(
      "handle: is not known here; it was deleted, has expired, or is another server's");
}

Clock::time_point ExpiryAfter(double seconds) {
  return Clock::now() +
         std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

absl::Status CheckNotEmpty(const char* field, uint64_t size) {
  if (size > 0) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(field, ": is 0; expected at least 1 byte"));
}

}  // namespace

Buffers::Buffers(Device& device, const Limits& limits, BeforeFree before_free)
    : device_(device),
      default_lease_seconds_(limits.lease_seconds),
      before_free_(std::move(before_free)),
      buffers_("max_buffers", limits.max_buffers),
      buffer_bytes_("max_buffer_bytes", limits.max_buffer_bytes),
      regions_("max_regions", limits.max_regions),
      region_bytes_("max_region_bytes", limits.max_region_bytes),
      reaper_(&Buffers::RemoveExpired, this) {}

Buffers::~Buffers() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  reaper_.join();
}

absl::StatusOr<Handle> Buffers::Create(uint64_t size, Lease lease,
                                       absl::FunctionRef<void()> make_room) {
  MOED_RETURN_IF_ERROR(CheckNotEmpty("size", size));
  MOED_ASSIGN_OR_RETURN(Entry entry, NewEntry(buffers_, lease));
  const uint64_t taken =
      size > buffer_bytes_.limit() ? size : RoundUp(size, device_.info().buffer_granularity);
  MOED_ASSIGN_OR_RETURN(Quota::Share bytes, buffer_bytes_.Take("size", taken));
  device_.Activate();
  absl::StatusOr<std::unique_ptr<Memory>> memory = device_.NewBuffer(size);
  if (absl::IsResourceExhausted(memory.status())) {
    make_room();
    memory = device_.NewBuffer(size);
  }
  MOED_RETURN_IF_ERROR(memory.status());
  entry.storage = Own(*std::move(memory), std::move(bytes));
  return Insert(std::move(entry));
}

absl::StatusOr<Buffers::Exported> Buffers::Export(const std::string& handle, Lease lease) {
  MOED_ASSIGN_OR_RETURN(const Entry first, Renew(handle));
  MOED_ASSIGN_OR_RETURN(Entry second, NewEntry(buffers_, lease));
  device_.Activate();
  MOED_ASSIGN_OR_RETURN(Region region, first.storage->memory->Export());
  second.storage = first.storage;
  return Exported{Insert(std::move(second)), std::move(region)};
}

absl::StatusOr<Handle> Buffers::Import(const Region& region, uid_t owner, bool read_only,
                                       Lease lease) {
  const auto* shared = std::get_if<SharedMemoryRegion>(&region);
  const char* size_field = shared != nullptr ? "region.shared_memory.size" : "region.cuda_ipc.size";
  const uint64_t size = std::visit([](const auto& memory) { return memory.size; }, region);
  MOED_RETURN_IF_ERROR(CheckNotEmpty(size_field, size));
  MOED_ASSIGN_OR_RETURN(Entry entry, NewEntry(regions_, lease));
  MOED_ASSIGN_OR_RETURN(Quota::Share bytes, region_bytes_.Take(size_field, size));
  device_.Activate();
  MOED_ASSIGN_OR_RETURN(std::unique_ptr<Memory> memory,
                        shared != nullptr ? MapSharedMemory(*shared, owner, read_only, device_)
                                          : device_.OpenIpc(std::get<CudaIpcRegion>(region)));
  entry.storage = Own(std::move(memory), std::move(bytes));
  entry.read_only = read_only;
  return Insert(std::move(entry));
}

absl::Status Buffers::Delete(const std::string& handle) {
  Table::node_type removed;  // freed after the lock is released
  const std::lock_guard lock(mutex_);
  removed = entries_.extract(handle);
  return removed.empty() ? UnknownHandle() : absl::OkStatus();
}

absl::StatusOr<OpenBuffer> Buffers::Open(const std::string& handle) {
  MOED_ASSIGN_OR_RETURN(Entry entry, Renew(handle));
  return OpenBuffer(std::move(entry.storage), entry.read_only);
}

BufferUse Buffers::use() const {
  const std::lock_guard lock(mutex_);
  return {buffers_.used(), buffer_bytes_.used(), regions_.used(), region_bytes_.used(), expired_};
}

absl::StatusOr<Buffers::Entry> Buffers::NewEntry(Quota& count, Lease lease) {
  Entry entry{.lease_seconds = lease.value_or(default_lease_seconds_)};
  if (!(entry.lease_seconds > 0 && entry.lease_seconds <= Limits::kLongestLeaseSeconds)) {
    return absl::InvalidArgumentError(absl::StrCat("lease_seconds: is ", entry.lease_seconds,
                                                   "; expected more than 0 and at most ",
                                                   Limits::kLongestLeaseSeconds));
  }
  MOED_ASSIGN_OR_RETURN(entry.count, count.Take("handle", 1));
  return entry;
}

std::shared_ptr<Storage> Buffers::Own(std::unique_ptr<Memory> memory, Quota::Share bytes) {
  return {new Storage{std::move(memory)},
          [this, bytes = std::move(bytes)](Storage* unused) mutable {
            device_.Activate();
            before_free_(unused->memory->bytes());
            delete unused;
            bytes.reset();
          }};
}

Handle Buffers::Insert(Entry entry) {
  Handle handle{RandomName(kHandleBytes), entry.storage->memory->bytes().size(),
                entry.lease_seconds};
  entry.expiry = ExpiryAfter(entry.lease_seconds);
  const std::lock_guard lock(mutex_);
  if (const Clock::time_point due = std::min(entry.expiry, Clock::now() + kTick);
      due < next_scan_) {
    next_scan_ = due;
    changed_.notify_one();
  }
  entries_.emplace(handle.name, std::move(entry));
  return handle;
}

absl::StatusOr<Buffers::Entry> Buffers::Renew(const std::string& handle) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(handle);
  if (found == entries_.end()) return UnknownHandle();
  Entry& entry = found->second;
  entry.expiry = ExpiryAfter(entry.lease_seconds);
  return Entry{entry.storage, entry.read_only};
}

// Clients cannot renew while the server stands still, as under `docker pause`, so that time does
// not count against their leases.
void Buffers::ForgivePause(Clock::time_point now) {
  if (entries_.empty() || now - kTick < next_scan_) return;
  for (auto& [handle, entry] : entries_) {
    entry.expiry =
        std::min(entry.expiry + (now - next_scan_) + kTick, ExpiryAfter(entry.lease_seconds));
  }
}

void Buffers::RemoveExpired() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const Clock::time_point now = Clock::now();
    ForgivePause(now);
    Clock::time_point next =
        entries_.empty() ? ExpiryAfter(Limits::kLongestLeaseSeconds) : now + kTick;
    std::vector<Table::node_type> removed;
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      if (entry->second.expiry <= now) {
        removed.push_back(entries_.extract(entry++));
      } else {
        next = std::min(next, entry++->second.expiry);
      }
    }
    next_scan_ = next;
    if (removed.empty()) {
      changed_.wait_until(lock, next);
      continue;
    }
    expired_ += removed.size();
    lock.unlock();  // freeing can wait for the GPU
    removed.clear();
    lock.lock();
  }
}

}  // namespace moed::server
