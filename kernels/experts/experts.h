#pragma once

#include "moed/kernels/core/op.h"
#include "moed/kernels/experts/expert_options.h"
#include "moed/kernels/experts/expert_weights.h"

namespace moed {

// Runs each token through the experts that it names, and sums their answers by weight in slot
// order. A token's bits do not depend on the rest of a batch of up to kMaxInvariantTokens.
struct Experts {
  static constexpr std::string_view kName = "experts";
  static constexpr int kMaxInvariantTokens = 256;

  struct Options {
    ExpertOptions experts;
    DType x_dtype = DType::kNone;  // of the answer: x's by default, or kF32

    static void Visit(auto& self, auto&& visit) {
      ExpertOptions::Visit(self.experts, visit);
      visit("x_dtype", self.x_dtype);
    }
    bool operator==(const Options&) const = default;
  };

  struct Inputs {
    Tensor x;        // [T, H]
    Tensor ids;      // [T, K]
    Tensor weights;  // [T, K]
    ExpertWeights experts;

    static void Visit(auto& self, auto&& visit) {
      visit("x", self.x, Role::kValues);
      visit("ids", self.ids, Role::kIndices);
      visit("weights", self.weights, Role::kWeights | Role::kValues);
      ExpertWeights::Visit(self.experts, visit);
    }
  };

  struct Outputs {
    Tensor x;  // [T, H]

    static void Visit(auto& self, auto&& visit) { visit("x", self.x, Role::kRows); }
  };

  static absl::StatusOr<Outputs> Describe(const Options& options, const Inputs& inputs);
  static void Enqueue(const Options& options, const Inputs& inputs, const Outputs& outputs,
                      internal::Launcher& launcher);
};

}  // namespace moed
