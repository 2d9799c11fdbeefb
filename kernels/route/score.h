// Scalar scores at full F32 accuracy, for both devices.
#pragma once

#include <cfloat>
#include <cmath>

#include "moed/kernels/core/host_device.h"
#include "moed/kernels/route/router_options.h"

namespace moed::internal {

// The logit that is ranked and scored. NaN stays NaN.
MOED_HOST_DEVICE float EffectiveLogit(float logit, float soft_cap) {
  if (soft_cap > 0) return soft_cap * tanhf(logit / soft_cap);
  return logit > FLT_MAX ? FLT_MAX : logit;
}

// From a gradient for the effective logit to one for the given `logit`.
MOED_HOST_DEVICE float ThroughSoftCap(float gradient, float logit, float soft_cap) {
  if (!(fabsf(logit) <= FLT_MAX)) return 0;
  if (soft_cap <= 0) return gradient;
  const float sech = 1 / coshf(logit / soft_cap);
  return gradient * sech * sech;
}

MOED_HOST_DEVICE float Sigmoid(float logit) { return 1 / (1 + expf(-logit)); }

MOED_HOST_DEVICE float SqrtSoftplus(float logit) {
  // Below -20, softplus is exp to within F32, and the root of exp need not underflow with it.
  if (logit < -20) return expf(logit / 2);
  return sqrtf(fmaxf(logit, 0) + log1pf(expf(-fabsf(logit))));
}

// The score of kSigmoid or kSqrtSoftplus.
MOED_HOST_DEVICE float PointScore(float logit, Score score) {
  if (!(logit >= -FLT_MAX)) return 0;
  return score == Score::kSigmoid ? Sigmoid(logit) : SqrtSoftplus(logit);
}

// The slope of log(score) for kSigmoid and kSqrtSoftplus.
MOED_HOST_DEVICE float LogSlope(float logit, Score score) {
  if (score == Score::kSigmoid) return Sigmoid(-logit);
  if (logit < -20) return 0.5F;
  const float root = SqrtSoftplus(logit);
  return Sigmoid(logit) / 2 / root / root;
}

// A softmax's numerator, where `largest` is the row's largest logit.
MOED_HOST_DEVICE float SoftmaxTerm(float logit, float largest) {
  return logit >= -FLT_MAX ? expf(logit - largest) : 0;
}

// Whether `expert` shares the sparse mixer's softmax with the choice `chosen`.
MOED_HOST_DEVICE bool InMixerWindow(float logit, int expert, float chosen_logit, int chosen,
                                    float jitter) {
  const bool ranks_later = logit < chosen_logit || (logit == chosen_logit && expert >= chosen);
  return ranks_later && !((chosen_logit - logit) / fmaxf(fabsf(logit), chosen_logit) > 2 * jitter);
}

// The sparse mixer's score of `chosen`, where logits[i] is the effective logit of expert i.
template <class Logits>
MOED_HOST_DEVICE float MixerScore(const Logits& logits, int experts, int chosen, float jitter) {
  const float chosen_logit = logits[chosen];
  if (!(chosen_logit >= -FLT_MAX)) return 0;
  double others = 0;  // in F32, thousands of equal terms drift past 1e-5
  for (int expert = 0; expert < experts; ++expert) {
    const float logit = logits[expert];
    if (expert == chosen || !InMixerWindow(logit, expert, chosen_logit, chosen, jitter)) continue;
    others += SoftmaxTerm(logit, chosen_logit);
  }
  return 1 / static_cast<float>(1 + others);
}

}  // namespace moed::internal
