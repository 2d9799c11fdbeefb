#pragma once

#include <optional>

#include "moed/kernels/core/op.h"
#include "moed/kernels/plan/plan.h"
#include "moed/kernels/route/loss_options.h"
#include "moed/kernels/route/router_options.h"

namespace moed {

// Picks each token's experts and weighs them. With a layout, it also plans their rows.
// Below, S is router.shared_experts and K' is top_k + S.
struct Route {
  static constexpr std::string_view kName = "route";

  struct Options {
    RouterOptions router;
    std::optional<LayoutOptions> layout;  // its num_experts may be 0 unless `replicas` is given
    DType ids_dtype = DType::kI32;        // or kI64
    std::optional<LossOptions> losses;

    static void Visit(auto& self, auto&& visit) {
      visit("router", self.router);
      visit("layout", self.layout);
      visit("ids_dtype", self.ids_dtype);
      visit("losses", self.losses);
    }
    bool operator==(const Options&) const = default;
  };

  struct Inputs {
    Tensor logits;         // [T, E], or [T, E + S] with shared_logits
    Tensor bias;           // [E]
    Tensor forced_ids;     // [T, top_k]
    Tensor active_tokens;  // [1]
    Tensor expert_scales;  // one for each column of logits
    Tensor replicas;       // [E + S, M]: each expert's physical ids, ended by a negative value
    Tensor expert_map;     // as in Plan
    Tensor padding_mask;   // [T] BOOL, set for a token that gets no expert
    Tensor total_counts;   // [B, E] indices or F32, which the balance loss takes for balance_counts

    static void Visit(auto& self, auto&& visit) {
      visit("logits", self.logits, Role::kValues);
      visit("bias", self.bias, Role::kValues);
      visit("forced_ids", self.forced_ids, Role::kIndices);
      visit("active_tokens", self.active_tokens, Role::kIndices);
      visit("expert_scales", self.expert_scales, Role::kValues);
      visit("replicas", self.replicas, Role::kIndices);
      visit("expert_map", self.expert_map, Role::kIndices);
      visit("padding_mask", self.padding_mask, Role::kMask);
      visit("total_counts", self.total_counts, Role::kIndices);
    }
  };

  // With `replicas`, `ids`, `packed` and the plan hold physical ids (-1 for an expert without a
  // replica); the other outputs stay logical.
  struct Outputs : Plan::Outputs {
    Tensor ids;               // [T, K']
    Tensor weights;           // [T, K'] F32
    Tensor residual_weights;  // [T] F32, with zero_experts
    Tensor packed;            // [T, K'] I32
    Tensor dense_weights;     // [T, E + S] F32; a repeated forced id has the sum of its weights
    Tensor mask;              // [T, E + S] BOOL
    Tensor expert_load;       // [E + S] I64. Added to, not overwritten: a running count of choices
    // With `losses`.
    Tensor balance_loss;    // [1] F32
    Tensor z_loss;          // [1] F32
    Tensor balance_counts;  // [B, E] I32: how often an expert's logit is among a token's top_k

    static void Visit(auto& self, auto&& visit) {
      visit("ids", self.ids, Role::kIndices);
      visit("weights", self.weights, Role::kWeights);
      visit("residual_weights", self.residual_weights, Role::kChecked);
      visit("packed", self.packed, Role::kIndices | Role::kOnRequest);
      visit("dense_weights", self.dense_weights, Role::kValues | Role::kOnRequest);
      visit("mask", self.mask, Role::kMask | Role::kOnRequest);
      visit("expert_load", self.expert_load, Role::kLoad | Role::kOnRequest);
      visit("balance_loss", self.balance_loss, Role::kValues);
      visit("z_loss", self.z_loss, Role::kValues);
      visit("balance_counts", self.balance_counts, Role::kIndices);
      Plan::Outputs::Visit(self, visit);
    }
  };

  static absl::StatusOr<Outputs> Describe(const Options& options, const Inputs& inputs);
  static void Trim(const Options& options, int64_t num_rows, Outputs& outputs);
  static void Enqueue(const Options& options, const Inputs& inputs, Outputs outputs,
                      internal::Launcher& launcher);
};

}  // namespace moed
