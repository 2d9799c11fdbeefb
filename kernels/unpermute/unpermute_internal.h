// The parts of Unpermute that the gradients build on.
#pragma once

#include "moed/kernels/core/launcher.h"
#include "moed/kernels/rows/row_map.h"

namespace moed::internal {

// For each slot of `map`, x[token] . y[row] plus row_addends[row]. `x` or the addends may be
// absent.
void EnqueueDots(const RowMap& map, const Tensor& x, const Tensor& y, const Tensor& row_addends,
                 const Tensor& dots, Launcher& launcher);

}  // namespace moed::internal
