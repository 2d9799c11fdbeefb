// An op runs as a short list of stages. A stage is a plain struct of checked sizes and raw
// pointers, with one RunOnCpu and one RunOnCuda. A null output is not wanted. A stage writes every
// element of its outputs, whatever they or its scratch held before, unless it reports a fault.
#pragma once

#include "moed/kernels/core/arrays.h"
#include "moed/kernels/core/context.h"
#include "moed/kernels/core/fault.h"

namespace moed::internal {

struct CudaQueue {
  CUstream_st* stream = nullptr;
  bool overlap = false;    // the next kernel may be scheduled while the previous one drains
  bool followed = false;   // what comes after the next kernel waits for it, and so may start early
  bool signalled = false;  // the last kernel launched lets the one after it start early
  const char* error = nullptr;  // the first failure
};

// A kernel that only waits, for a call whose last working kernel has signalled.
struct FenceStage {};
void RunOnCuda(const FenceStage& stage, CudaQueue& queue);

}  // namespace moed::internal
