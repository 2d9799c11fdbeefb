#include "moed/server/transport/memory_watch.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <new>
#include <sstream>
#include <utility>

#include "moed/server/runtime/base/file_descriptor.h"
#include "moed/server/runtime/devices/host_memory.h"

namespace moed::server {
namespace {

// About 50 MB can arrive on loopback in one tick.
constexpr std::chrono::milliseconds kWatchTick(25);
constexpr int kTicksForHostMemory = 20;  // which takes many files to read
constexpr int kTicksForTrim = 400;

struct ProcessMemory {
  uint64_t mapped = 0;
  uint64_t anonymous = 0;  // and resident
  uint64_t data = 0;
};

ProcessMemory ReadProcessMemory(const FileDescriptor& statm) {
  std::array<char, 256> text{};
  if (pread(statm.get(), text.data(), text.size() - 1, 0) <= 0) return {};
  std::istringstream numbers(text.data());
  std::array<uint64_t, 6> bytes{};
  for (uint64_t& size : bytes) {
    numbers >> size;
    size *= sysconf(_SC_PAGESIZE);
  }
  return {.mapped = bytes[0], .anonymous = bytes[1] - bytes[2], .data = bytes[5]};
}

uint64_t RoomUnder(int resource, uint64_t used) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return limit.rlim_cur - std::min<uint64_t>(limit.rlim_cur, used);
}

// The free memory does not include what gRPC already holds, so gRPC reaches this quota, and cancels
// calls, well before memory runs out.
uint64_t QuotaFor(uint64_t max_host_bytes, const ProcessMemory& own, uint64_t free_bytes) {
  constexpr uint64_t kLeastWanted = 256 << 20;
  constexpr uint64_t kForSmallCalls = 16 << 20;
  // The extra quarter is for requests that are still arriving.
  const uint64_t wanted = std::max(max_host_bytes + max_host_bytes / 4, kLeastWanted);
  const uint64_t allowed =
      std::min(RoomUnder(RLIMIT_AS, own.mapped), RoomUnder(RLIMIT_DATA, own.data));
  return std::max(std::min({wanted, allowed / 2, free_bytes / 4 * 3}), kForSmallCalls);
}

}  // namespace

MemoryWatch::MemoryWatch(uint64_t max_host_bytes, SetQuota set_quota)
    : max_host_bytes_(max_host_bytes),
      set_quota_(std::move(set_quota)),
      thread_([this](const std::stop_token& stop) { Watch(stop); }) {}

void MemoryWatch::Watch(const std::stop_token& stop) const {
  // After malloc_trim, the next requests must fault their pages in again. So only growth beyond
  // that of usual requests triggers it.
  const uint64_t growth_for_trim = std::max<uint64_t>(max_host_bytes_ / 8, 32 << 20);
  const FileDescriptor statm(open("/proc/self/statm", O_RDONLY | O_CLOEXEC));
  uint64_t free_bytes = UINT64_MAX;
  uint64_t after_trim = UINT64_MAX;
  uint64_t quota = 0;
  for (int64_t tick = 0; !stop.stop_requested(); ++tick, std::this_thread::sleep_for(kWatchTick)) {
    try {
      ProcessMemory own = ReadProcessMemory(statm);
      after_trim = std::min(after_trim, own.anonymous);
      const bool grown = own.anonymous - after_trim > growth_for_trim;
      if (grown || tick % kTicksForTrim == 0) {
        malloc_trim(0);
        own = ReadProcessMemory(statm);
        after_trim = own.anonymous;
      }
      if (grown || tick % kTicksForHostMemory == 0) {
        // When descriptors have run out this reads nothing, and the previous figure is kept.
        const HostMemory host = ReadHostMemory();
        if (host.total_bytes > 0) free_bytes = host.free_bytes;
      }
      const uint64_t next = QuotaFor(max_host_bytes_, own, free_bytes);
      if (std::exchange(quota, next) != next) set_quota_(next);
    } catch (const std::bad_alloc&) {
      set_quota_(quota = QuotaFor(max_host_bytes_, {}, 0));
    }
  }
}

}  // namespace moed::server
