// What the process keeps for each device: the CPU's threads, and each GPU's status word.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "moed/kernels/core/context.h"

namespace moed::python {

using Launch = absl::FunctionRef<absl::Status(const Context&)>;

// Each completes `context` for its device and launches. On the CPU, a fault is the result.
absl::Status LaunchOnCpu(Context context, Launch launch);
absl::Status LaunchOnCuda(int device, Context context, Launch launch);

bool IsCurrentCudaDevice(int device);

// Waits for every GPU that has run an op, and returns and clears a fault that one recorded.
absl::Status TakeCudaFault();

constexpr int kMaxCpuThreads = 1024;
int CpuThreads();
void SetCpuThreads(int threads);  // 0 is the default

}  // namespace moed::python
