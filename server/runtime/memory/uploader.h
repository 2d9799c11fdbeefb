#pragma once

#include <condition_variable>
#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "moed/server/runtime/devices/device.h"

namespace moed::server {

// Fills device memory from the host, for several threads at once. A GPU gets the bytes through a
// few pinned buffers, each with a stream of its own, which are freed with this.
class Uploader {
 public:
  static absl::StatusOr<std::unique_ptr<Uploader>> Create(Device& device);

  // Returns when the bytes have arrived.
  absl::Status Write(std::span<const std::byte> from, std::byte* to);

 private:
  struct FreePinned {
    Device* device;
    void operator()(std::byte* memory) const { device->Free(MemoryKind::kPinned, memory); }
  };
  struct Channel {
    std::unique_ptr<std::byte, FreePinned> staging;
    std::unique_ptr<Stream> stream;
  };

  explicit Uploader(Device& device) : device_(device) {}

  Channel Borrow();
  void GiveBack(Channel channel);

  Device& device_;
  std::mutex mutex_;
  std::condition_variable given_back_;
  std::vector<Channel> idle_;
};

}  // namespace moed::server
