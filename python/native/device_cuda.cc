#include "moed/python/native/devices.h"

#if MOED_WITH_CUDA

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/op.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::python {
namespace {

constexpr int kMaxDevices = 256;

std::array<std::atomic<bool>, kMaxDevices> used_devices;

absl::Status StatusOf(cudaError_t error) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();
  return absl::UnavailableError(absl::StrCat("CUDA: ", cudaGetErrorString(error)));
}

absl::Status OnDevice(int device, absl::FunctionRef<absl::Status()> work) {
  int previous = 0;
  MOED_RETURN_IF_ERROR(StatusOf(cudaGetDevice(&previous)));
  if (previous == device) return work();
  MOED_RETURN_IF_ERROR(StatusOf(cudaSetDevice(device)));
  absl::Status status = work();
  status.Update(StatusOf(cudaSetDevice(previous)));
  return status;
}

}  // namespace

absl::Status LaunchOnCuda(int device, Context context, Launch launch) {
  return OnDevice(device, [&] {
    used_devices.at(device).store(true, std::memory_order_relaxed);
    context.device = DeviceKind::kCuda;
    return launch(context);
  });
}

bool IsCurrentCudaDevice(int device) {
  int current = 0;
  return StatusOf(cudaGetDevice(&current)).ok() && current == device;
}

absl::Status TakeCudaFault() {
  for (int device = 0; device < kMaxDevices; ++device) {
    if (!used_devices[device]) continue;
    MOED_RETURN_IF_ERROR(OnDevice(device, [] { return StatusOf(cudaDeviceSynchronize()); }));
  }
  return moed::TakeCudaFault();
}

}  // namespace moed::python

#else

namespace moed::python {

absl::Status LaunchOnCuda(int /*device*/, Context /*context*/, Launch /*launch*/) {
  return absl::UnimplementedError(
      "this build of moed has no CUDA kernels; install it again with nvcc on PATH");
}

bool IsCurrentCudaDevice(int /*device*/) { return false; }

absl::Status TakeCudaFault() { return absl::OkStatus(); }

}  // namespace moed::python

#endif
