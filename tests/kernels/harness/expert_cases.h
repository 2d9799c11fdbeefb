// Expert layers drawn at random. Their tokens and inner values are of about unit size.
#pragma once

#include <string>

#include "moed/tests/kernels/harness/execute.h"

namespace moed::test {

// kU8 stands for MXFP4.
constexpr DType kWeightFormats[] = {DType::kBF16, DType::kF16, DType::kF32, DType::kF8E4M3,
                                    DType::kU8};

// Each INT4 stack draws its groups, zero points and order.
constexpr DType kInt4 = DType::kI32;
constexpr DType kNvfp4 = DType::kI8;

struct LayerSizes {
  int tokens;
  int top_k;
  int experts;
  int hidden;
  int inner;
};

// Adds gate_up and down, with any scales, under names that start with `prefix`. Neighbouring scales
// differ by up to 16 times, and leave each weight exact in BF16.
void AddExpertWeights(Random& random, const std::string& prefix, DType format,
                      const ExpertOptions& options, const LayerSizes& sizes, Tensors& in);

Case<Experts> MakeExperts(Random& random, DType format, DType dtype, const LayerSizes& sizes,
                          const ExpertOptions& options = {}, Load load = Load::kEven);
// Its gate's logits are exact in F32, in any order of summation.
Case<Forward> MakeForward(Random& random, DType format, DType dtype, const LayerSizes& sizes,
                          const LayerOptions& options);

Case<Experts> RandomExpertsCall(Random& random);
Case<Forward> RandomForward(Random& random);
// In INT4 or NVFP4, or with a scale for each row.
Case<Experts> RandomQuantizedExpertsCall(Random& random);
Case<Forward> RandomQuantizedForward(Random& random);

// Stores INT4 experts as Kimi K2's are, for which a GPU has a decoder of its own.
void MakeSymmetric(Tensors& in);

// Cuts a call of Experts down to some of its tokens.
void KeepTokens(Tensors& in, int first, int count);

}  // namespace moed::test
