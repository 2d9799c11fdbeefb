// The status word of the GPU calls that bring none of their own. It is in host memory that every
// GPU can write, so looking at it takes no wait.
#pragma once

#include "absl/status/statusor.h"
#include "moed/kernels/core/fault.h"

namespace moed::internal {

// Made on first use, and never freed, since captured graphs name it.
absl::StatusOr<StatusWord*> UnclaimedFaultWord();

// Gives the word's value and clears it.
StatusWord TakeUnclaimedFault();

}  // namespace moed::internal
