// The experts' activations, one value at a time. A NaN stays one through every clamp. `Options` is
// ExpertOptions, or another struct with its `activation`, `limit` and `alpha`.
#pragma once

#include <cmath>

#include "moed/kernels/core/expert_activation.h"
#include "moed/kernels/core/host_device.h"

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

template <class Options>
MOED_HOST_DEVICE float LimitOf(const Options& options) {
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
  template <class Options>
  MOED_HOST_DEVICE explicit Swiglu(const Options& options)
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

template <class Options>
MOED_HOST_DEVICE float Activate(const Options& options, float g, float u) {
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

}  // namespace moed::internal
