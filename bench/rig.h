#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "moed/kernels/core/context.h"

namespace moed::bench {

using Memory = std::shared_ptr<std::byte>;

// A device to time calls on. A failure throws std::runtime_error, since no figure can follow it.
class Rig {
 public:
  virtual ~Rig() = default;

  virtual std::string Name() const = 0;
  // Without a workspace.
  virtual Context context() = 0;
  virtual Memory Allocate(size_t bytes) = 0;
  // As the server keeps a model.
  virtual Memory AllocateWeights(size_t bytes) { return Allocate(bytes); }
  // Between any two places, host or device; complete on return.
  virtual void Transfer(void* to, const void* from, size_t bytes) = 0;
  // The fastest plain copy that the device has, launched as an op would be. Both are aligned.
  virtual void LaunchCopy(void* to, const void* from, size_t bytes) = 0;
  // The same for a read of a multiple of 1 MiB.
  virtual void LaunchRead(const std::byte* from, size_t bytes) = 0;
  // Keeps a GPU's tensor cores busy in BF16, or a CPU's vector units in F32. Returns the
  // operations.
  virtual double LaunchArithmetic() = 0;
  // Runs launch(0) to launch(launches - 1) several times over, and gives the median time of one.
  virtual double SecondsPerLaunch(int launches, const std::function<void(int)>& launch) = 0;
};

std::unique_ptr<Rig> MakeCpuRig(int threads);
std::unique_ptr<Rig> MakeCudaRig(int ordinal, bool overlap);

}  // namespace moed::bench
