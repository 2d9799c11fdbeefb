// The checks and the stages of the losses, which Route and its gradient share.
#pragma once

#include <optional>

#include "moed/kernels/core/check.h"
#include "moed/kernels/route/loss_stages.h"
#include "moed/kernels/route/route.h"
#include "moed/kernels/route/route_gradient.h"

namespace moed::internal {

Padding PaddingOf(const auto& inputs) {
  return {Indices(inputs.active_tokens), inputs.padding_mask.template as<const uint8_t>()};
}

absl::Status CheckPadding(const Gate& gate, const Tensor& active_tokens,
                          const Tensor& padding_mask);
absl::Status CheckLosses(const Gate& gate, const std::optional<LossOptions>& losses,
                         const Tensor& total_counts);

// Whether the balance loss can count the router's own choices: they are the K largest logits.
bool CountsOwnChoices(const Route::Options& options, const Route::Inputs& inputs,
                      const Route::Outputs& outputs);

// With CountsOwnChoices, `outputs.ids` must hold the logical ids.
void EnqueueLosses(const Route::Options& options, const Route::Inputs& inputs,
                   Route::Outputs outputs, Launcher& launcher);
void EnqueueLossGradient(const RouteGradient::Options& options, const RouteGradient::Inputs& inputs,
                         const Tensor& grad_logits, Launcher& launcher);

}  // namespace moed::internal
