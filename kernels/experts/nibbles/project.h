#pragma once

#include "moed/kernels/experts/project_stages.h"

namespace moed::internal::nibbles {

// Launches a stage whose weights have four bits, on any GPU.
void ProjectInAnyFormat(const ProjectStage& stage, CudaQueue& queue);

}  // namespace moed::internal::nibbles
