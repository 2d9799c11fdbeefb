#pragma once

#include "moed/kernels/core/context.h"

namespace moed::test {

// Copies one word in a kernel that starts as early as the stream's previous kernel allows, and does
// not wait for it, as some of TensorRT-LLM's do not. False on a GPU that cannot overlap kernels.
bool LaunchHastyReader(CUstream_st* stream, const void* from, void* to);

}  // namespace moed::test
