#pragma once

#include <optional>

#include "moed/kernels/core/op.h"
#include "moed/kernels/route/loss_options.h"
#include "moed/kernels/route/router_options.h"

namespace moed {

// The gradient of Route's weights and losses with respect to its logits, the choice of experts held
// fixed. A logit that is not finite, a slot whose id is out of range and a norm of zero all give
// zero.
struct RouteGradient {
  static constexpr std::string_view kName = "route_gradient";

  struct Options {
    RouterOptions router;
    std::optional<LossOptions> losses;

    static void Visit(auto& self, auto&& visit) {
      visit("router", self.router);
      visit("losses", self.losses);
    }
  };

  struct Inputs {
    Tensor logits;         // as given to Route
    Tensor expert_scales;  // as given to Route
    Tensor ids;            // [T, K'] as Route gives them without `replicas`
    Tensor grad_weights;   // [T, K']; it and `ids` may be absent where a loss has a gradient
    // The rest are for the losses.
    Tensor active_tokens;      // as given to Route
    Tensor padding_mask;       // as given to Route
    Tensor total_counts;       // as given to Route, or else its balance_counts
    Tensor grad_balance_loss;  // [1]
    Tensor grad_z_loss;        // [1]

    static void Visit(auto& self, auto&& visit) {
      visit("logits", self.logits, Role::kValues);
      visit("expert_scales", self.expert_scales, Role::kValues);
      visit("ids", self.ids, Role::kIndices);
      visit("grad_weights", self.grad_weights, Role::kValues);
      visit("active_tokens", self.active_tokens, Role::kIndices);
      visit("padding_mask", self.padding_mask, Role::kMask);
      visit("total_counts", self.total_counts, Role::kIndices);
      visit("grad_balance_loss", self.grad_balance_loss, Role::kValues);
      visit("grad_z_loss", self.grad_z_loss, Role::kValues);
    }
  };

  struct Outputs {
    Tensor grad_logits;  // the shape of logits, F32

    static void Visit(auto& self, auto&& visit) {
      visit("grad_logits", self.grad_logits, Role::kValues);
    }
  };

  static absl::StatusOr<Outputs> Describe(const Options& options, const Inputs& inputs);
  static void Enqueue(const Options& options, const Inputs& inputs, const Outputs& outputs,
                      internal::Launcher& launcher);
};

}  // namespace moed
