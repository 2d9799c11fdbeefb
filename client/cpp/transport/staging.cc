#include "moed/client/cpp/transport/staging.h"

#include <bit>
#include <limits>
#include <list>
#include <mutex>
#include <utility>

#include "absl/time/clock.h"

namespace moed::transport {
namespace {

// Striping costs a round trip more than a message does, and shared memory costs none.
constexpr size_t kMinStripedBytes = 1 << 20;
constexpr size_t kMinSharedBytes = kMinBorrowedBytes;
constexpr absl::Duration kMaxIdleTime = absl::Seconds(5);

// Rounds a size up by at most a quarter, so that batches of similar sizes share a block.
size_t BlockSize(size_t size) {
  const size_t step = std::bit_floor(size) / 4;
  return (size + step - 1) / step * step;
}

bool EndsTheCall(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
         absl::IsCancelled(status) || absl::IsUnauthenticated(status);
}

}  // namespace

// Blocks are freed by the endpoint's chores, so that no call waits for that.
class Staging::Idle : public std::enable_shared_from_this<Idle> {
 public:
  explicit Idle(Endpoint& endpoint) : endpoint_(endpoint) {}

  // The smallest that fits.
  std::unique_ptr<Lease> Take(size_t size) {
    const std::lock_guard lock(mutex_);
    auto best = entries_.end();
    for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
      if (entry->expiry == absl::InfinitePast() || entry->block->size() < size) continue;
      if (best == entries_.end() || entry->block->size() < best->block->size()) best = entry;
    }
    if (best == entries_.end()) return nullptr;
    std::unique_ptr<Lease> block = std::move(best->block);
    entries_.erase(best);
    return block;
  }

  void Add(std::unique_ptr<Lease> block, bool reusable) {
    const std::lock_guard lock(mutex_);
    entries_.push_front(
        {std::move(block), reusable ? absl::Now() + kMaxIdleTime : absl::InfinitePast()});
    if (!reusable) SweepSoon();
    KeepSweeping();
  }

  void ExpireAll() {
    const std::lock_guard lock(mutex_);
    for (Entry& entry : entries_) entry.expiry = absl::InfinitePast();
    if (!entries_.empty()) SweepSoon();
  }

 private:
  struct Entry {
    std::unique_ptr<Lease> block;
    absl::Time expiry;
  };

  void SweepSoon() { SweepAfter(absl::ZeroDuration(), /*periodic=*/false); }

  void KeepSweeping() {
    if (!entries_.empty() && !std::exchange(sweeping_, true)) {
      SweepAfter(absl::Seconds(1), /*periodic=*/true);
    }
  }

  void SweepAfter(absl::Duration delay, bool periodic) {
    endpoint_.Later(delay, [weak = weak_from_this(), periodic] {
      if (const std::shared_ptr<Idle> idle = weak.lock()) idle->Sweep(periodic);
    });
  }

  void Sweep(bool periodic) {
    std::list<Entry> expired;  // freed after the lock is released
    const std::lock_guard lock(mutex_);
    const absl::Time now = absl::Now();
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      const auto current = entry++;
      if (current->expiry <= now) expired.splice(expired.end(), entries_, current);
    }
    if (periodic) sweeping_ = false;
    KeepSweeping();
  }

  Endpoint& endpoint_;
  std::mutex mutex_;
  std::list<Entry> entries_;  // the last used first
  bool sweeping_ = false;
};

Staging::Staging(Endpoint& endpoint, TaskPool& task_pool)
    : endpoint_(endpoint),
      task_pool_(task_pool),
      can_share_(endpoint.is_unix_socket()),
      idle_(std::make_shared<Idle>(endpoint)) {}

size_t Staging::Threshold() const {
  constexpr size_t kNever = std::numeric_limits<size_t>::max();
  if (endpoint_.options().always_inline || endpoint_.is_balanced()) return kNever;
  if (can_share_) return kMinSharedBytes;
  return endpoint_.connections() > 1 ? kMinStripedBytes : kNever;
}

absl::StatusOr<std::unique_ptr<Lease>> Staging::Take(size_t size, const Terms& terms) {
  if (std::unique_ptr<Lease> block = idle_->Take(size)) return block;
  if (can_share_) {
    Lease::Result block = Lease::CreateShared(endpoint_, BlockSize(size), {}, terms);
    if (block.ok() || EndsTheCall(block.status())) return block;
    // The server cannot map our memory, for example because its container has its own /dev/shm.
    if (!absl::IsResourceExhausted(block.status())) can_share_ = false;
    if (size < kMinStripedBytes) return nullptr;
  }
  Lease::Result block = Lease::Create(endpoint_, BlockSize(size), {}, terms);
  if (block.ok() || EndsTheCall(block.status())) return block;
  return nullptr;
}

void Staging::Give(std::unique_ptr<Lease> block, bool reusable) {
  idle_->Add(std::move(block), reusable);
}

void Staging::DropIdle() { idle_->ExpireAll(); }

absl::Status Staging::Fill(const Lease& block, Sources from, const Terms& terms) {
  if (block.mapping().data == nullptr) return WriteStriped(task_pool_, block, from, terms);
  WriteMapped(task_pool_, block, from);
  return absl::OkStatus();
}

absl::Status Staging::Drain(const Lease& block, Targets to, const Terms& terms) {
  if (block.mapping().data == nullptr) return ReadStriped(task_pool_, block, to, terms);
  ReadMapped(task_pool_, block, to);
  return absl::OkStatus();
}

}  // namespace moed::transport
