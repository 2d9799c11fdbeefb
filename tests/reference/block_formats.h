// MXFP8, MXFP4 and NVFP4, by the rules in docs/ops.md.
#pragma once

#include "moed/kernels/quantize/quantization_options.h"

namespace moed::reference {

// A block's stored scale, and what multiplies its values.
struct BlockScale {
  int code;
  float factor;
};

float PlainNan();  // with every bit set but the sign

// `magnitude` is the block's largest, or NaN. `outer` is NVFP4's given scale.
BlockScale ScaleOfBlock(const QuantizationOptions& options, float magnitude, float outer);
int CodeInBlock(Format format, float value, float factor);

}  // namespace moed::reference
