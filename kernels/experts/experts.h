#pragma once

#include "moed/kernels/core/op.h"
#include "moed/kernels/experts/expert_options.h"

namespace moed {

// One matrix of each of E experts, from `in` values to `out`. The dtype of `values` names the
// format:
//
//   BF16, F16, F32   values [E, out, in], and no scales
//   F8_E4M3          values [E, out, in]; F32 scales [E, ceil(out / 128), ceil(in / 128)], which
//                    multiply. Where gate and up are halves, each half starts a block of its own
//   U8 (MXFP4)       values [E, out, in / 32, 16], two E2M1 a byte with the low nibble first; U8
//                    scales [E, out, in / 32], which stand for 2^(s - 127)
struct ExpertMatrices {
  Tensor values;
  Tensor scales;
  Tensor bias;  // [E, out] of any float dtype; optional
};

struct ExpertWeights {
  ExpertMatrices gate_up;  // from H to 2 I, or to I for an activation without a gate
  ExpertMatrices down;     // from I to H

  static void Visit(auto& self, auto&& visit) {
    visit("gate_up", self.gate_up.values, Role::kResident);
    visit("gate_up_scales", self.gate_up.scales, Role::kResident);
    visit("gate_up_bias", self.gate_up.bias, Role::kResident);
    visit("down", self.down.values, Role::kResident);
    visit("down_scales", self.down.scales, Role::kResident);
    visit("down_bias", self.down.bias, Role::kResident);
  }
};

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
