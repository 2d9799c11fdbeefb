// The activations of core/activation.h, on vectors.
#if defined(MOED_ACTIVATION_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_ACTIVATION_INL_H_
#undef MOED_ACTIVATION_INL_H_
#else
#define MOED_ACTIVATION_INL_H_
#endif

#include "moed/kernels/core/activation.h"
#include "moed/kernels/core/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

// A NaN stays one.
HWY_INLINE Floats Capped(Floats values, Floats limit) {
  return hn::IfThenElse(hn::Gt(values, limit), limit, values);
}

HWY_INLINE Floats NormalProbability(Floats x) {
  const Floats t = hn::Div(Splat(1), hn::MulAdd(hn::Abs(x), Splat(kNormalTailSlope), Splat(1)));
  Floats factor = Splat(kNormalTailTerms[0]);
  HWY_UNROLL(8)
  for (size_t i = 1; i < kNormalTailTerms.size(); ++i) {
    factor = hn::MulAdd(factor, t, Splat(kNormalTailTerms[i]));
  }
  const Floats tail =
      hn::Mul(hn::Mul(factor, t), ExpOfNegative(hn::Mul(hn::Mul(x, Splat(-0.5F)), x)));
  return hn::IfThenElse(hn::Gt(x, Splat(0)), hn::Sub(Splat(1), tail), tail);
}

template <class Options>
HWY_INLINE Floats ActivateLanes(const Options& options, Floats g, Floats u) {
  const Floats limit = Splat(options.limit);
  const bool limited = options.limit > 0;
  if (limited) u = hn::Neg(Capped(hn::Neg(Capped(u, limit)), limit));
  if (limited && options.activation != ExpertActivation::kCappedSilu) g = Capped(g, limit);
  switch (options.activation) {
    case ExpertActivation::kSilu:
      return hn::Mul(hn::Mul(g, Sigmoid(g)), u);
    case ExpertActivation::kSwigluOai:
      return hn::Mul(hn::Mul(g, Sigmoid(hn::Mul(Splat(options.alpha), g))), hn::Add(u, Splat(1)));
    case ExpertActivation::kCappedSilu:
      g = hn::Mul(g, Sigmoid(g));
      return hn::Mul(limited ? Capped(g, limit) : g, u);
    case ExpertActivation::kGelu:
      return hn::Mul(hn::Mul(g, NormalProbability(g)), u);
    case ExpertActivation::kGeluTanh: {  // (1 + tanh z) / 2 is the logistic function of 2 z
      constexpr float kSqrtEightOverPi = 1.59576912F;
      const Floats slope =
          Polynomial(hn::Mul(g, g), kSqrtEightOverPi, kSqrtEightOverPi * 0.044715F);
      return hn::Mul(hn::Mul(g, Sigmoid(hn::Mul(g, slope))), u);
    }
    default:
      return hn::IfThenZeroElse(hn::Lt(u, Splat(0)), hn::Mul(u, u));
  }
}

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
