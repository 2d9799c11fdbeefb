// The experts' activations, one value at a time. A NaN stays one through every clamp. `Options` is
// ExpertOptions, or another struct with its `activation`, `limit` and `alpha`.
#pragma once

#include <array>
#include <cmath>

#include "moed/kernels/core/expert_activation.h"
#include "moed/kernels/core/host_device.h"

namespace moed::internal {

// On a GPU these two flush denormals, on which the library's versions spend as much again.
MOED_HOST_DEVICE float QuickExp2(float exponent) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
#else
  return std::exp2(exponent);
#endif
}

MOED_HOST_DEVICE float QuickInverse(float value) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return 1 / value;
#endif
}

constexpr float kLog2OfE = 1.44269504F;

MOED_HOST_DEVICE float Logistic(float x) { return QuickInverse(1 + QuickExp2(x * -kLog2OfE)); }

// The tail of the standard normal distribution is exp(-x^2 / 2) times a smooth factor. With t as
// 1 / (1 + kNormalTailSlope |x|), t times this polynomial interpolates the factor at Chebyshev's
// nodes, to within 3e-7 of its value. The highest power comes first.
constexpr float kNormalTailSlope = 0.3125F;
constexpr std::array kNormalTailTerms = {0.035608783F, -0.13704752F, 0.14263057F, -0.0067243772F,
                                         0.10661487F,  0.10929506F,  0.12496428F, 0.12465843F};

// Unlike (1 + erf) / 2, this does not cancel in the negative tail.
MOED_HOST_DEVICE float NormalProbability(float x) {
  constexpr std::array kTerms = kNormalTailTerms;  // a GPU cannot index the host's copy
  const float t = QuickInverse(fmaf(fabsf(x), kNormalTailSlope, 1));
  float factor = kTerms[0];
  for (size_t i = 1; i < kTerms.size(); ++i) factor = fmaf(factor, t, kTerms[i]);
  const float tail = factor * t * QuickExp2(x * (-kLog2OfE / 2) * x);
  return x > 0 ? 1 - tail : tail;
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

// The two steps of Activate, for a caller that skips the first where there is no limit.
template <class Options>
MOED_HOST_DEVICE void ApplyLimit(const Options& options, float& g, float& u) {
  u = Clamped(u, LimitOf(options));
  g = Capped(g, options.activation == ExpertActivation::kCappedSilu ? INFINITY : LimitOf(options));
}

template <class Options>
MOED_HOST_DEVICE float ActivateLimited(const Options& options, float g, float u) {
  constexpr float kSqrtEightOverPi = 1.59576912F;
  switch (options.activation) {
    case ExpertActivation::kSilu:
      return g * Logistic(g) * u;
    case ExpertActivation::kSwigluOai:
      return g * Logistic(options.alpha * g) * (u + 1);
    case ExpertActivation::kCappedSilu:
      return Capped(g * Logistic(g), LimitOf(options)) * u;
    case ExpertActivation::kGelu:
      return g * NormalProbability(g) * u;
    case ExpertActivation::kGeluTanh:  // (1 + tanh z) / 2 is the logistic function of 2 z
      return g * Logistic(kSqrtEightOverPi * g * (1 + 0.044715F * g * g)) * u;
    default:
      return u < 0 ? 0 : u * u;
  }
}

template <class Options>
MOED_HOST_DEVICE float Activate(const Options& options, float g, float u) {
  if (options.activation <= ExpertActivation::kSwigluOai) return Swiglu(options)(g, u);
  ApplyLimit(options, g, u);
  return ActivateLimited(options, g, u);
}

}  // namespace moed::internal
