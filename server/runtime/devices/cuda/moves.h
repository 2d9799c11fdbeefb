// The kernel that begins and ends a call's work on a GPU.
#pragma once

#include <span>

#include "moed/kernels/core/stage.h"
#include "moed/server/runtime/devices/move.h"

namespace moed::server {

// A stream's own words in device memory, which are zero between calls.
struct StreamWords {
  StatusWord status;
  unsigned finished_blocks;
};

void LaunchMoves(internal::CudaQueue& queue, std::span<const Move> moves);

// Makes the moves unless the status has a fault. When the host can see all the work's writes,
// copies the status to `report`, in pinned memory.
void LaunchLastMoves(internal::CudaQueue& queue, std::span<const Move> moves, StreamWords* words,
                     StatusWord* report);

}  // namespace moed::server
