#pragma once

#include "moed/kernels/core/op.h"
#include "moed/kernels/experts/experts.h"
#include "moed/kernels/route/router_options.h"

namespace moed {

// All that a checkpoint holds of one MoE block.
struct LayerWeights {
  // [E, H] of any float dtype, with a row for each zero expert too. Without it, a call must give
  // ids and weights.
  Tensor gate;
  Tensor gate_bias;      // [E], added to the logits
  Tensor score_bias;     // [E], Route's `bias`
  Tensor expert_scales;  // [E], as in Route
  ExpertWeights experts;
  // Optional, [E] I32, for a layer that holds only some experts, or none. It gives each id's place
  // in `experts`, or -1 if the id adds nothing. The zero experts' places follow the last of those.
  Tensor expert_map;
  // Optional: one expert that every token takes. Several shared experts are one wider one.
  ExpertWeights shared;
  Tensor shared_gate;  // [1, H]; the shared expert's answer is multiplied by sigmoid(shared_gate x)

  static void Visit(auto& self, auto&& visit) {
    visit("gate", self.gate, Role::kResident);
    visit("gate_bias", self.gate_bias, Role::kResident);
    visit("score_bias", self.score_bias, Role::kResident);
    visit("expert_scales", self.expert_scales, Role::kResident);
    ExpertWeights::Visit(self.experts, visit);
    visit("expert_map", self.expert_map, Role::kResident);
    visit("shared_gate_up", self.shared.gate_up.values, Role::kResident);
    visit("shared_gate_up_scales", self.shared.gate_up.scales, Role::kResident);
    visit("shared_gate_up_bias", self.shared.gate_up.bias, Role::kResident);
    visit("shared_gate_up_row_scales", self.shared.gate_up.row_scales, Role::kResident);
    visit("shared_gate_up_zero_points", self.shared.gate_up.zero_points, Role::kResident);
    visit("shared_gate_up_order", self.shared.gate_up.order, Role::kResident);
    visit("shared_down", self.shared.down.values, Role::kResident);
    visit("shared_down_scales", self.shared.down.scales, Role::kResident);
    visit("shared_down_bias", self.shared.down.bias, Role::kResident);
    visit("shared_down_row_scales", self.shared.down.row_scales, Role::kResident);
    visit("shared_down_zero_points", self.shared.down.zero_points, Role::kResident);
    visit("shared_down_order", self.shared.down.order, Role::kResident);
    visit("shared_gate", self.shared_gate, Role::kResident);
  }
};

// All that a config says of one MoE block.
struct LayerOptions {
  // Its shared_experts must be 0. A zero expert answers with its input.
  RouterOptions router;
  ExpertOptions experts;
  ExpertOptions shared;  // its weigh_input and first_expert are unused
  bool operator==(const LayerOptions&) const = default;
};

// A model's whole MoE block, without the residual: the gate's GEMM, Route, Experts and the shared
// expert. A token's bits do not depend on the rest of a batch of up to kMaxInvariantTokens.
struct Forward {
  static constexpr std::string_view kName = "forward";
  static constexpr int kMaxInvariantTokens = Experts::kMaxInvariantTokens;

  struct Options {
    LayerOptions layer;
    bool routed_only = false;      // leaves the shared expert out
    DType x_dtype = DType::kNone;  // of the answer: x's by default, or kF32

    static void Visit(auto& self, auto&& visit) {
      visit("router", self.layer.router, Scope::kLibrary);
      visit("experts", self.layer.experts, Scope::kLibrary);
      visit("shared", self.layer.shared, Scope::kLibrary);
      visit("routed_only", self.routed_only);
      visit("x_dtype", self.x_dtype);
    }
    bool operator==(const Options&) const = default;
  };

  struct Inputs {
    Tensor x;  // [T, H]
    // Both or neither, [T, K] for any K. They replace the gate and Route.
    Tensor ids;
    Tensor weights;
    LayerWeights layer;

    static void Visit(auto& self, auto&& visit) {
      visit("x", self.x, Role::kValues);
      visit("ids", self.ids, Role::kIndices);
      visit("weights", self.weights, Role::kWeights | Role::kValues);
      LayerWeights::Visit(self.layer, visit);
    }
  };

  struct Outputs {
    Tensor x;  // [T, H]
    // The gate's choices, so not for a call that gives its own.
    Tensor ids;      // [T, top_k] I32
    Tensor weights;  // [T, top_k] F32

    static void Visit(auto& self, auto&& visit) {
      visit("x", self.x, Role::kRows);
      visit("ids", self.ids, Role::kIndices | Role::kOnRequest);
      visit("weights", self.weights, Role::kWeights | Role::kOnRequest);
    }
  };

  static absl::StatusOr<Outputs> Describe(const Options& options, const Inputs& inputs);
  static void Enqueue(const Options& options, const Inputs& inputs, Outputs outputs,
                      internal::Launcher& launcher);
};

}  // namespace moed
