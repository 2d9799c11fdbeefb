// The parts of Quantize that Permute builds on.
#pragma once

#include "moed/kernels/quantize/quantize.h"
#include "moed/kernels/rows/row_map.h"

namespace moed::internal {

// The values in a quantized row.
inline int QuantizedWidth(const QuantizationOptions& options, const Tensor& x) {
  return static_cast<int>(x.shape[1]) / (IsGated(options.activation) ? 2 : 1);
}

// Whether the given `scales` are the experts', so that a call needs each row's expert.
inline bool ScalesByExpert(const QuantizationOptions& options, const Tensor& scales) {
  if (options.format == Format::kNvfp4) return scales.shape.rank() == 1 && scales.shape[0] > 1;
  return !IsBlockFormat(options.format) && options.scaling == Scaling::kPerExpert;
}

// Checks the options against `x`, the given `scales` and the output's `rows`.
absl::Status CheckQuantization(const QuantizationOptions& options, const Tensor& x,
                               const Tensor& scales, int64_t rows);

// Checks that swizzled scales let each expert start a tile. Its first row is a multiple of `step`,
// which `source` gives.
absl::Status CheckTiles(const QuantizationOptions& options, const char* source, int64_t step);

// CheckQuantization, and then describes `rows` rows of output.
absl::StatusOr<Quantize::Outputs> DescribeQuantized(const QuantizationOptions& options,
                                                    const Tensor& x, const Tensor& scales,
                                                    int64_t rows);

// The map's fields for scales are filled in here.
void EnqueueQuantized(const QuantizationOptions& options, const Tensor& x, const Tensor& scales,
                      const Choices& experts, const RowMap& map, const Quantize::Outputs& outputs,
                      Launcher& launcher);

}  // namespace moed::internal
