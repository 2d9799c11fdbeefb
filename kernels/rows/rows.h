// What the ops that move rows share: the map from slots to rows, and the scatter that follows it.
#pragma once

#include "moed/kernels/core/check.h"
#include "moed/kernels/core/launcher.h"
#include "moed/kernels/rows/row_map.h"

namespace moed::internal {

// Checks a required `slot_rows` whose tokens are `tokens`.
absl::Status CheckSlotRows(const Tensor& slot_rows, const Axis& tokens);

// The sizes, slot_rows and status of a map; the rest is left at its default.
RowMap MapOf(const Tensor& slot_rows, int64_t rows, const Launcher& launcher);

// Completes the map of a plan that the caller gave, working out `row_tokens` where it is absent.
void AddCallersRowTokens(const Tensor& row_tokens, RowMap& map, Launcher& launcher);

void EnqueueScatter(const RowMap& map, const Tensor& x, const Tensor& y, Launcher& launcher);

}  // namespace moed::internal
