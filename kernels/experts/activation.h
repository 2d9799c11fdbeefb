// What both devices do with a finished sum. A NaN stays one through every clamp.
#pragma once

#include <cmath>

#include "moed/kernels/experts/project_stages.h"

namespace moed::internal {

MOED_HOST_DEVICE float Logistic(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + __expf(-x));
#else
  return 1 / (1 + std::exp(-x));
#endif
}

MOED_HOST_DEVICE float Activate(const ExpertOptions& options, float g, float u) {
  constexpr float kSqrtHalf = 0.70710678F;
  constexpr float kSqrtEightOverPi = 1.59576912F;
  const float limit = options.limit > 0 ? options.limit : INFINITY;
  const auto capped = [limit](float value) { return value > limit ? limit : value; };
  u = -capped(-capped(u));
  if (options.activation != ExpertActivation::kCappedSilu) g = capped(g);
  switch (options.activation) {
    case ExpertActivation::kSilu:
      return g * Logistic(g) * u;
    case ExpertActivation::kSwigluOai:
      return g * Logistic(options.alpha * g) * (u + 1);
    case ExpertActivation::kCappedSilu:
      return capped(g * Logistic(g)) * u;
    case ExpertActivation::kGelu:
      return 0.5F * g * (1 + erff(g * kSqrtHalf)) * u;
    case ExpertActivation::kGeluTanh:  // (1 + tanh z) / 2 is the logistic function of 2 z
      return g * Logistic(kSqrtEightOverPi * g * (1 + 0.044715F * g * g)) * u;
    case ExpertActivation::kReluSquared:
      break;
  }
  return u < 0 ? 0 : u * u;
}

// The value of a column of the stage's target, from its sums with their biases. Unless the stage is
// gated, the two are the same.
MOED_HOST_DEVICE float Finished(const ProjectStage& stage, float first, float up) {
  if (stage.finish == Finish::kNone) return first;
  return stage.finish == Finish::kSigmoid ? Logistic(first) : Activate(stage.options, first, up);
}

}  // namespace moed::internal
