// A stand-in for a GPU that runs the CPU kernels and is strict where a GPU is: work runs only when
// its stream is waited for, a graph keeps the arguments that it was captured with, and the host
// crashes if it touches device memory.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "moed/server/runtime/devices/device.h"

namespace moed::test {

struct FakeControls {
  // While it is stalled, waits do not return.
  void Stall(bool stall) {
    stalled = stall;
    stalled.notify_all();
  }

  std::atomic<bool> refuse_launches = false;
  std::atomic<bool> refuse_captures = false;
  std::atomic<bool> lost = false;
  std::atomic<bool> stalled = false;
  std::atomic<uint64_t> largest_allocation = UINT64_MAX;
  std::atomic<uint64_t> free_bytes = uint64_t{8} << 30;  // as it reports them

  std::atomic<int> launches = 0;  // eager or replayed
  std::atomic<int> copies = 0;
  std::atomic<uint64_t> uploaded_bytes = 0;  // by copies and by moves
  std::atomic<uint64_t> downloaded_bytes = 0;
  std::atomic<int> allocations = 0;
  std::atomic<int> live_allocations = 0;
  std::atomic<int> live_graphs = 0;
  std::atomic<int> graphs_at_last_free = 0;
};

// `controls` must outlive the device.
std::unique_ptr<server::Device> OpenFakeDevice(FakeControls& controls);

}  // namespace moed::test
