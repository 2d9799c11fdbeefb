#include "moed/server/runtime/memory/uploader.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "moed/kernels/core/status_macros.h"

namespace moed::server {
namespace {

// While one channel's bytes cross the bus, other threads fill theirs.
constexpr int kChannels = 8;
constexpr size_t kChannelBytes = 4 << 20;

}  // namespace

absl::StatusOr<std::unique_ptr<Uploader>> Uploader::Create(Device& device) {
  std::unique_ptr<Uploader> uploader(new Uploader(device));
  if (device.info().shares_host_memory) return uploader;
  device.Activate();
  for (int i = 0; i < kChannels; ++i) {
    MOED_ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, device.NewStream());
    MOED_ASSIGN_OR_RETURN(std::byte* const staging,
                          device.Allocate(MemoryKind::kPinned, kChannelBytes));
    uploader->idle_.push_back({{staging, FreePinned{&device}}, std::move(stream)});
  }
  return uploader;
}

absl::Status Uploader::Write(std::span<const std::byte> from, std::byte* to) {
  if (device_.info().shares_host_memory) {
    std::ranges::copy(from, to);
    return absl::OkStatus();
  }
  device_.Activate();
  Channel channel = Borrow();
  absl::Status status;
  for (size_t done = 0; done < from.size() && status.ok(); done += kChannelBytes) {
    const size_t bytes = std::min(kChannelBytes, from.size() - done);
    std::memcpy(channel.staging.get(), from.data() + done, bytes);
    status = channel.stream->Copy(to + done, channel.staging.get(), bytes);
    status.Update(channel.stream->Wait());
  }
  GiveBack(std::move(channel));
  return status;
}

Uploader::Channel Uploader::Borrow() {
  std::unique_lock lock(mutex_);
  given_back_.wait(lock, [&] { return !idle_.empty(); });
  Channel channel = std::move(idle_.back());
  idle_.pop_back();
  return channel;
}

void Uploader::GiveBack(Channel channel) {
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(channel));
  given_back_.notify_one();
}

}  // namespace moed::server
