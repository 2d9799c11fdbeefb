#pragma once

#include "moed/kernels/core/op.h"
#include "moed/kernels/unpermute/unpermute.h"

namespace moed {

// The gradients of Unpermute. No two slots may name one row. grad_x, y and the residual share a
// dtype.
struct UnpermuteGradient {
  static constexpr std::string_view kName = "unpermute_gradient";

  struct Options {
    static void Visit(auto& /*self*/, auto&& /*visit*/) {}
  };

  struct Inputs : Unpermute::Inputs {
    Tensor grad_x;      // [T, H]
    Tensor row_tokens;  // [R], optional: the plan's, which saves working it out

    static void Visit(auto& self, auto&& visit) {
      Unpermute::Inputs::Visit(self, visit);
      visit("grad_x", self.grad_x, Role::kRows);
      visit("row_tokens", self.row_tokens, Role::kIndices);
    }
  };

  // One for each input that was given. The values of y are read for grad_weights alone.
  struct Outputs {
    Tensor grad_y;                 // [R, H]; zero in rows that no slot names
    Tensor grad_weights;           // [T, K] F32; 0 without a row
    Tensor grad_residual;          // [T, H]
    Tensor grad_residual_weights;  // [T] F32

    static void Visit(auto& self, auto&& visit) {
      visit("grad_y", self.grad_y, Role::kRows);
      visit("grad_weights", self.grad_weights, Role::kValues);
      visit("grad_residual", self.grad_residual, Role::kRows);
      visit("grad_residual_weights", self.grad_residual_weights, Role::kValues);
    }
  };

  static absl::StatusOr<Outputs> Describe(const Options& options, const Inputs& inputs);
  static void Enqueue(const Options& options, const Inputs& inputs, const Outputs& outputs,
                      internal::Launcher& launcher);
};

}  // namespace moed
