#pragma once

#include "moed/kernels/core/op.h"

namespace moed {

// Sums each token's rows by weight: fused multiply-adds in F32 from zero, in slot order, then the
// residual, rounded once.
struct Unpermute {
  static constexpr std::string_view kName = "unpermute";

  struct Options {
    DType x_dtype = DType::kNone;  // y's by default, or kF32

    static void Visit(auto& self, auto&& visit) { visit("x_dtype", self.x_dtype); }
    bool operator==(const Options&) const = default;
  };

  struct Inputs {
    Tensor y;                 // [R, H]
    Tensor slot_rows;         // [T, K]
    Tensor weights;           // [T, K], default 1
    Tensor residual;          // [T, H], any float dtype
    Tensor residual_weights;  // [T], default 1; needs a residual

    static void Visit(auto& self, auto&& visit) {
      visit("y", self.y, Role::kRows);
      visit("slot_rows", self.slot_rows, Role::kIndices);
      visit("weights", self.weights, Role::kWeights);
      visit("residual", self.residual, Role::kRows);
      visit("residual_weights", self.residual_weights, Role::kValues);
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
