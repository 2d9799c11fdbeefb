#include "moed/server/runtime/layers/fit.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::server {
namespace {

// For the calls' scratch and the server itself, beside the lanes' own memory.
constexpr uint64_t kLeastSpareBytes = 256 << 20;

// `room` is what is free for weights.
std::string WaysToFit(std::span<const CheckpointLayer> layers, uint64_t room,
                      const DeviceInfo& device) {
  size_t fitting = 0;
  while (fitting < layers.size() && ResidentBytes(layers[fitting]) <= room) {
    room -= ResidentBytes(layers[fitting++]);
  }
  std::string advice =
      fitting == 0
          ? absl::StrCat("Even alone, with --layers, layer ", layers[0].index, " takes ",
                         InUnits(ResidentBytes(layers[0])), " and does not fit.")
          : absl::StrCat("Split the layers among several servers: --layers=", layers[0].index, "-",
                         layers[fitting - 1].index, " fits here.");
  if (!device.shares_host_memory) advice += " --device=cpu serves from the host's memory instead.";
  if (!layers[0].offsets.experts.down.scales) {
    advice += " --quantize=fp8 or int4 makes the experts smaller.";
  }
  return advice + " --shard=I/N splits each layer's experts among N servers.";
}

}  // namespace

absl::StatusOr<Residents> FitOnDevice(std::span<const CheckpointLayer> layers, Device& device,
                                      const Limits& limits) {
  uint64_t weights = 0;
  for (const CheckpointLayer& layer : layers) weights += ResidentBytes(layer);
  const uint64_t lanes = limits.lanes * Lane::kDeviceBytes;
  const uint64_t working = lanes + kLeastSpareBytes;
  device.Activate();
  MOED_ASSIGN_OR_RETURN(const uint64_t free, device.FreeBytes());
  if (weights + working <= free) {
    return Residents{.bytes = weights,
                     .layers = static_cast<int>(layers.size()),
                     .spare_bytes = free - weights - lanes};
  }
  return absl::ResourceExhaustedError(absl::StrCat(
      "--model: does not fit on ", device.info().name, ": it needs ", weights + working, " bytes (",
      InUnits(weights), " of weights and ", InUnits(working), " to run calls), but ", free,
      " bytes (", InUnits(free), ") are free. ",
      WaysToFit(layers, free - std::min(free, working), device.info())));
}

std::string InUnits(uint64_t bytes) {
  const auto count = static_cast<double>(bytes);
  return count < 1e9 ? absl::StrFormat("%.1f MB", count / 1e6)
                     : absl::StrFormat("%.2f GB", count / 1e9);
}

}  // namespace moed::server
