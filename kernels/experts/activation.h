// What both devices do with a finished sum. A NaN stays one through every clamp.
#pragma once

#include <cmath>

#include "moed/kernels/experts/project_stages.h"

namespace moed::internal {

MOED_HOST_DEVICE float Logistic(float x) {
#ifdef __CUDA_ARCH__
  // The library's versions spend as much again on denormals, which adding 1 loses anyway.
  float result = x * -1.44269504F;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 0f3F800000; rcp.approx.ftz.f32 %0, %0;"
      : "+f"(result));
  return result;
#else
  return 1 / (1 + std::exp(-x));
#endif
}

MOED_HOST_DEVICE float LimitOf(const ExpertOptions& options) {
  return options.limit > 0 ? options.limit : INFINITY;
}

MOED_HOST_DEVICE float Capped(float value, float limit) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
#else
  return value > limit ? limit : value;
#endif
}

MOED_HOST_DEVICE float Clamped(float value, float limit) {
  return -Capped(-Capped(value, limit), limit);
}

// kSilu and kSwigluOai, with no branch for each value.
struct Swiglu {
  MOED_HOST_DEVICE explicit Swiglu(const ExpertOptions& options)
      : limit(LimitOf(options)),
        alpha(options.activation == ExpertActivation::kSwigluOai ? options.alpha : 1),
        addend(options.activation == ExpertActivation::kSwigluOai ? 1 : 0) {}

  MOED_HOST_DEVICE float operator()(float g, float u) const {
    g = Capped(g, limit);
    return g * Logistic(alpha * g) * (Clamped(u, limit) + addend);
  }

  float limit;
  float alpha;
  float addend;
};

MOED_HOST_DEVICE float Activate(const ExpertOptions& options, float g, float u) {
  constexpr float kSqrtHalf = 0.70710678F;
  constexpr float kSqrtEightOverPi = 1.59576912F;
  if (options.activation <= ExpertActivation::kSwigluOai) return Swiglu(options)(g, u);
  const float limit = LimitOf(options);
  u = Clamped(u, limit);
  if (options.activation != ExpertActivation::kCappedSilu) g = Capped(g, limit);
  switch (options.activation) {
    case ExpertActivation::kCappedSilu:
      return Capped(g * Logistic(g), limit) * u;
    case ExpertActivation::kGelu:
      return 0.5F * g * (1 + erff(g * kSqrtHalf)) * u;
    case ExpertActivation::kGeluTanh:  // (1 + tanh z) / 2 is the logistic function of 2 z
      return g * Logistic(kSqrtEightOverPi * g * (1 + 0.044715F * g * g)) * u;
    default:
      return u < 0 ? 0 : u * u;
  }
}

// The value of a column of the stage's target, from its sums with their biases. Unless the stage is
// gated, the two are the same.
MOED_HOST_DEVICE float Finished(const ProjectStage& stage, float first, float up) {
  if (stage.finish == Finish::kNone) return first;
  return stage.finish == Finish::kSigmoid ? Logistic(first) : Activate(stage.options, first, up);
}

}  // namespace moed::internal
