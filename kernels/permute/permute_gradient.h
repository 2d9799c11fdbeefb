#pragma once

#include "moed/kernels/core/op.h"

namespace moed {

// The gradients of Permute, without quantization, and of SortChunks, whose K is 1.
struct PermuteGradient {
  static constexpr std::string_view kName = "permute_gradient";

  struct Options {
    bool weigh_input = false;

    static void Visit(auto& self, auto&& visit) { visit("weigh_input", self.weigh_input); }
  };

  struct Inputs {
    Tensor grad_y;            // [R, H]
    Tensor grad_row_weights;  // [R], optional
    Tensor slot_rows;         // [T, K]
    Tensor x;                 // [T, H] in grad_y's dtype, with weigh_input
    Tensor weights;           // [T, K], with weigh_input

    static void Visit(auto& self, auto&& visit) {
      visit("grad_y", self.grad_y, Role::kRows);
      visit("grad_row_weights", self.grad_row_weights, Role::kValues);
      visit("slot_rows", self.slot_rows, Role::kIndices);
      visit("x", self.x, Role::kRows);
      visit("weights", self.weights, Role::kWeights);
    }
  };

  struct Outputs {
    Tensor grad_x;        // [T, H] in grad_y's dtype
    Tensor grad_weights;  // [T, K] F32, with grad_row_weights or weigh_input; 0 without a row

    static void Visit(auto& self, auto&& visit) {
      visit("grad_x", self.grad_x, Role::kRows);
      visit("grad_weights", self.grad_weights, Role::kValues);
    }
  };

  static absl::StatusOr<Outputs> Describe(const Options& options, const Inputs& inputs);
  static void Enqueue(const Options& options, const Inputs& inputs, const Outputs& outputs,
                      internal::Launcher& launcher);
};

}  // namespace moed
