// A router's balance loss and z-loss, and their gradient, in float64.
#pragma once

#include "moed/kernels/route/route.h"
#include "moed/kernels/route/route_gradient.h"
#include "moed/tests/reference/answer.h"

namespace moed::reference {

void AddLosses(const Route::Options& options, const Route::Inputs& inputs, Answer& answer);

// Adds to the answer's grad_logits, and to their slack.
void AddLossGradient(const RouteGradient::Options& options, const RouteGradient::Inputs& inputs,
                     Answer& answer);

}  // namespace moed::reference
