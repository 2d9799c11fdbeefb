#pragma once

#include "moed/kernels/experts/project_stages.h"

namespace moed::internal {

// Launches a stage whose weights have four bits, on any GPU.
void ProjectNibbles(const ProjectStage& stage, CudaQueue& queue);

}  // namespace moed::internal
