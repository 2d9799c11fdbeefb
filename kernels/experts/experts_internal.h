// The parts of Experts that Forward builds on.
#pragma once

#include <string_view>

#include "moed/kernels/experts/experts.h"
#include "moed/kernels/experts/project_stages.h"

namespace moed::internal {

absl::Status CheckTokens(const Tensor& x);
absl::Status CheckChosen(const Tensor& x, const Tensor& ids, const Tensor& weights);
absl::StatusOr<Tensor> DescribeAnswer(const Tensor& x, DType x_dtype);
// Errors put `prefix` before the name of a tensor or an option.
absl::Status CheckExperts(std::string_view prefix, const ExpertOptions& options,
                          const ExpertWeights& weights, int64_t hidden);

// Makes `rows` ready for any number of projections.
Operand EnqueueOperand(const Tensor& rows, Launcher& launcher);

// Runs all tokens through the only expert of `weights`, into scratch.
Tensor EnqueueDenseExpert(const ExpertOptions& options, const ExpertWeights& weights,
                          const Operand& x, Launcher& launcher);

// Added to each token's sum after its experts, as in Unpermute.
struct Residual {
  Tensor rows;
  Tensor weights;
};

void EnqueueRoutedExperts(const ExpertOptions& options, const Experts::Inputs& inputs,
                          const Operand& x, const Residual& residual, const Tensor& answer,
                          Launcher& launcher);

}  // namespace moed::internal
