#pragma once

#include <cstdint>
#include <vector>

#include "moed/kernels/core/tensor.h"
#include "moed/kernels/route/router_options.h"
#include "moed/tests/reference/host_tensor.h"

namespace moed::reference {

// A float64 result, and how much further than its usual rounding F32 may be from it: where it
// underflows, or where it falls on the other side of a threshold.
struct Estimate {
  double value = 0;
  double doubt = 0;
};

int NumExperts(const RouterOptions& router, const Tensor& logits);  // E

// For the inputs of Route or of its gradient.
bool IsPadding(const auto& inputs, int64_t token) {
  return (inputs.active_tokens && token >= IndexAt(inputs.active_tokens, 0)) ||
         ValueOr(inputs.padding_mask, token, 0) != 0;
}

// One token's scores and weights in float64. `ids` has one entry for each slot, -1 for none.
class Gate {
 public:
  Gate(const RouterOptions& router, const Tensor& logits, const Tensor& expert_scales,
       int64_t token);

  int experts() const { return experts_; }
  double logit(int column) const { return logits_[column]; }  // capped; NaN stays
  // Of a column, for every score but kSparseMixer.
  Estimate Score(int column) const;

  // Whether the slot's weight comes from a logit.
  bool IsScored(const std::vector<int>& ids, int slot) const;
  std::vector<Estimate> SlotScores(const std::vector<int>& ids) const;
  double Norm(const std::vector<Estimate>& scores) const;
  double Factor(int column) const;  // all that multiplies a normalized score
  std::vector<Estimate> Weights(const std::vector<int>& ids) const;

  // For softmax and the sparse mixer: each expert's share of the softmax that scores `slot`.
  std::vector<Estimate> Shares(const std::vector<int>& ids, int slot) const;

 private:
  const RouterOptions& router_;
  Tensor expert_scales_;
  int experts_;
  std::vector<double> logits_;
  std::vector<Estimate> softmax_;
};

}  // namespace moed::reference
