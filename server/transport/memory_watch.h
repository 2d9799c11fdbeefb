#pragma once

#include <cstdint>
#include <functional>
#include <thread>

namespace moed::server {

// Keeps gRPC from running the process out of memory. gRPC aborts when an allocation fails, but only
// cancels calls when it passes its quota, so this adjusts the quota to the free memory. It also
// returns the heap's free pages to the system, since each of malloc's arenas would stay as large as
// it ever was.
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
