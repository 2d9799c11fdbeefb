#pragma once

#include <cstdint>
#include <functional>
#include <thread>

namespace moed::server {

// Keeps the messages that gRPC holds within what the process can have. gRPC aborts when an
// allocation fails, but cancels calls when it passes its quota, so the quota follows the memory
// that is free. It also gives the heap's free pages back, since each thread has a part of the heap
// that keeps the most it ever held.
class MemoryWatch {
 public:
  using SetQuota = std::function<void(uint64_t bytes)>;

  // `set_quota` is called on a thread of the watch's.
  MemoryWatch(uint64_t max_host_bytes, SetQuota set_quota);

 private:
  void Watch(const std::stop_token& stop) const;

  const uint64_t max_host_bytes_;
  const SetQuota set_quota_;
  std::jthread thread_;
};

}  // namespace moed::server
