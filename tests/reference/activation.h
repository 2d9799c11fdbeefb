// The activations of Experts and Quantize, in float64.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "moed/kernels/experts/expert_options.h"

namespace moed::reference {

inline double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

inline double Activated(const ExpertOptions& options, double g, double u) {
  const double limit = options.limit == 0 ? HUGE_VAL : options.limit;
  const double low = std::min(g, limit);
  u = std::clamp(u, -limit, limit);
  switch (options.activation) {
    case ExpertActivation::kSilu:
      return low * Sigmoid(low) * u;
    case ExpertActivation::kSwigluOai:
      return (u + 1) * low * Sigmoid(options.alpha * low);
    case ExpertActivation::kCappedSilu:
      return std::min(g * Sigmoid(g), limit) * u;
    case ExpertActivation::kGelu:
      return low * std::erfc(-low / std::numbers::sqrt2) / 2 * u;
    case ExpertActivation::kGeluTanh:  // (1 + tanh z) / 2 would cancel in the negative tail
      return low * u *
             Sigmoid(std::sqrt(8 / std::numbers::pi) * (low + 0.044715 * std::pow(low, 3)));
    case ExpertActivation::kReluSquared:
      break;
  }
  return std::pow(std::max(u, 0.0), 2);
}

}  // namespace moed::reference
