#pragma once

#include <atomic>
#include <cstddef>
#include <span>

namespace moed::server {

// Touching a mapped file past its end raises SIGBUS, on whichever thread does it. While a guard
// lives, that replaces its pages with private zeros, and the thread goes on. Any other SIGBUS goes
// to the handler that the process had before.
class BusGuard {
 public:
  explicit BusGuard(std::span<std::byte> pages);
  ~BusGuard();
  BusGuard(const BusGuard&) = delete;
  BusGuard& operator=(const BusGuard&) = delete;

  bool tripped() const { return tripped_; }

  // For the signal handler. False unless the address is in the pages and they were replaced.
  bool Absorb(const void* address);

 private:
  const std::span<std::byte> pages_;
  std::atomic<bool> tripped_ = false;
};

}  // namespace moed::server
