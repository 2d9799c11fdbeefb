#pragma once

#include <cstddef>
#include <cstdint>

#include "moed/kernels/core/fault.h"

struct CUstream_st;  // what cudaStream_t points to

namespace moed {

class ThreadPool;

enum class DeviceKind : uint8_t { kCpu, kCuda };

constexpr size_t kWorkspaceAlignment = 16;

// Where a call runs. Every pointer in the call must be reachable from that device.
struct Context {
  DeviceKind device = DeviceKind::kCpu;
  // CUDA: the stream to launch on. Its device must be the calling thread's current one.
  CUstream_st* stream = nullptr;
  // CUDA, sm_90 and later: lets a call's first kernel be scheduled while the stream's previous one
  // drains (programmatic dependent launch). It still waits for that kernel before it reads.
  bool overlap_previous = true;
  // CPU: threads to share the work with. Null runs it all on the calling thread.
  ThreadPool* threads = nullptr;
  // At least WorkspaceBytes() of scratch, aligned to kWorkspaceAlignment. Its content is ignored.
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
  // Where kernels report a bad value. The caller zeroes it, and reads it with FaultStatus() once
  // the work is complete. Without it, a CPU call returns its own fault, and a GPU call's fault is
  // returned by TakeCudaFault() or by the process's next such call.
  StatusWord* status = nullptr;
  // CUDA, sm_90 and later: lets the stream's next kernel be scheduled before this call has written
  // its outputs. Only for a next kernel that waits before it reads, as all of moed's do.
  bool overlap_next = false;
};

// Whether this build has the CUDA kernels.
bool BuiltWithCuda();

}  // namespace moed
