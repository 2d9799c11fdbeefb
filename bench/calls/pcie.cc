#include "moed/bench/calls/pcie.h"

#include <memory>

#include "moed/bench/calls/loops.h"
#include "moed/client/cpp/transport/cuda_driver.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::bench {
namespace {

using transport::CallCuda;

constexpr size_t kCopyBytes = 64 << 20;

absl::StatusOr<std::shared_ptr<void>> Allocate(const char* allocate, const char* release) {
  void* memory = nullptr;
  MOED_RETURN_IF_ERROR(CallCuda(allocate, &memory, kCopyBytes));
  return std::shared_ptr<void>(memory, [=](void* used) { CallCuda(release, used).IgnoreError(); });
}

}  // namespace

absl::StatusOr<double> PinnedBandwidth(const std::string& uuid) {
  MOED_ASSIGN_OR_RETURN(const int index, transport::FindCudaDevice(uuid));
  MOED_ASSIGN_OR_RETURN(const auto current, transport::UseCudaDevice(index));
  MOED_ASSIGN_OR_RETURN(const auto host, Allocate("cuMemAllocHost_v2", "cuMemFreeHost"));
  MOED_ASSIGN_OR_RETURN(const auto device, Allocate("cuMemAlloc_v2", "cuMemFree_v2"));
  const Step in_and_out = [&] {
    MOED_RETURN_IF_ERROR(CallCuda("cuMemcpyHtoD_v2", device.get(), host.get(), kCopyBytes));
    return CallCuda("cuMemcpyDtoH_v2", host.get(), device.get(), kCopyBytes);
  };
  Samples samples;
  MOED_RETURN_IF_ERROR(Measure({in_and_out}, /*rate=*/0, absl::Milliseconds(100), samples));
  return 2 * kCopyBytes / samples.Percentile(50) / 1e3;
}

}  // namespace moed::bench
