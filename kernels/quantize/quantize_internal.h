// The parts of Quantize that Permute builds on.
#pragma once

#include "moed/kernels/quantize/quantize.h"
#include "moed/kernels/rows/row_map.h"

namespace moed::internal {

// Checks the options against `x` and the given `scales`, and describes `rows` rows of output.
absl::StatusOr<Quantize::Outputs> DescribeQuantized(const QuantizationOptions& options,
                                                    const Tensor& x, const Tensor& scales,
                                                    int64_t rows);

// The map's fields for scales are filled in here.
void EnqueueQuantized(const QuantizationOptions& options, const Tensor& x, const Tensor& scales,
                      const Choices& experts, const RowMap& map, const Quantize::Outputs& outputs,
                      Launcher& launcher);

}  // namespace moed::internal
