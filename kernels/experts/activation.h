// What both devices do with a finished sum.
#pragma once

#include "moed/kernels/core/activation.h"
#include "moed/kernels/experts/project_stages.h"

namespace moed::internal {

// The value of a column of the stage's target, from its sums with their biases. Unless the stage is
// gated, the two are the same.
MOED_HOST_DEVICE float Finished(const ProjectStage& stage, float first, float up) {
  if (stage.finish == Finish::kNone) return first;
  return stage.finish == Finish::kSigmoid ? Logistic(first) : Activate(stage.options, first, up);
}

}  // namespace moed::internal
