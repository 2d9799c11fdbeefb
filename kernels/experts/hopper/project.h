#pragma once

#include "moed/kernels/experts/project_stages.h"

namespace moed::internal {

// Launches the stage with Hopper's own instructions. False, with nothing done, on another GPU, for
// weights other than BF16 and FP8, and for rows that tensor copies cannot address.
bool TryProjectOnHopper(const ProjectStage& stage, CudaQueue& queue);

}  // namespace moed::internal
