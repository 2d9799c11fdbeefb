#include "moed/server/runtime/devices/bus_guard.h"

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <vector>

namespace moed::server {
namespace {

// The signal handler can take this lock safely, since no thread touches guarded pages while it
// holds the lock.
class SpinLock {
 public:
  void lock() {
    while (held_.test_and_set(std::memory_order_acquire)) sched_yield();
  }
  void unlock() { held_.clear(std::memory_order_release); }

 private:
  std::atomic_flag held_;
};

// A process has one handler for a signal, so this is global.
class BusHandler {
 public:
  static BusHandler& Get() {
    static auto* const handler = new BusHandler;  // never destroyed, like the signal's action
    return *handler;
  }

  void Add(BusGuard* guard) {
    const std::lock_guard lock(lock_);
    guards_.push_back(guard);
  }

  void Remove(BusGuard* guard) {
    const std::lock_guard lock(lock_);
    std::erase(guards_, guard);
  }

 private:
  BusHandler() {
    struct sigaction action = {};
    action.sa_sigaction = [](int, siginfo_t* info, void*) { Get().Handle(*info); };
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &previous_);
  }

  void Handle(const siginfo_t& info) {
    const int error = errno;
    const std::lock_guard lock(lock_);
    const auto absorb = [&](BusGuard* guard) { return guard->Absorb(info.si_addr); };
    const bool sent = info.si_code <= 0;  // by kill, not by a fault that would happen again
    if (sent || std::ranges::none_of(guards_, absorb)) sigaction(SIGBUS, &previous_, nullptr);
    if (sent) raise(SIGBUS);
    errno = error;
  }

  SpinLock lock_;
  std::vector<BusGuard*> guards_;
  struct sigaction previous_ = {};
};

}  // namespace

BusGuard::BusGuard(std::span<std::byte> pages) : pages_(pages) { BusHandler::Get().Add(this); }

BusGuard::~BusGuard() { BusHandler::Get().Remove(this); }

bool BusGuard::Absorb(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  if (byte < pages_.data() || byte >= pages_.data() + pages_.size()) return false;
  if (tripped_.exchange(true)) return true;
  const bool replaced =
      mmap(pages_.data(), pages_.size(), PROT_READ | PROT_WRITE,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) != MAP_FAILED;
  tripped_ = replaced;
  return replaced;
}

}  // namespace moed::server
