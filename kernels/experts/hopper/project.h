#pragma once

#include "moed/kernels/experts/project_stages.h"

namespace moed::internal {

// Launches the stage with Hopper's own instructions. False, with nothing done, on another GPU, for
// F16 or F32 weights, and for rows that tensor copies cannot address.
bool TryProjectOnHopper(const ProjectStage& stage, CudaQueue& queue);

}  // namespace moed::internal
