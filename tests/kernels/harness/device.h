#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "absl/status/status.h"
#include "moed/kernels/core/context.h"

namespace moed::test {

// The two ways to run a call on a device, which must give the same bits.
enum class Mode : uint8_t {
  kDirect,    // CPU: on the calling thread. CUDA: eagerly
  kIndirect,  // CPU: with a thread pool. CUDA: captured in a graph and replayed
};

// Every method has finished its work when it returns.
class Device {
 public:
  using Work = std::function<absl::Status(Context)>;

  virtual ~Device() = default;

  virtual const char* Name(Mode mode) const = 0;
  // At least `bytes`, aligned to 256, or null. It may move or lose its content at the next call.
  virtual char* Arena(size_t bytes) = 0;
  // Each pointer is to the arena or to host memory.
  virtual absl::Status Copy(void* to, const void* from, size_t bytes) = 0;
  virtual absl::Status Execute(Mode mode, const Work& work) = 0;
};

// Null when the build or the machine has no such device.
Device* FindDevice(DeviceKind kind);

bool HasHopperGpu();

}  // namespace moed::test
