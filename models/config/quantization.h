// Which modules are quantized, and mostly how, is read from the tensors. The config supplies only
// what they cannot show.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "moed/models/config/settings.h"

namespace moed::internal {

// How tensors named `qweight` and `qzeros` are to be read.
enum class Packing : uint8_t { kUnknown, kGptq, kGptqV2, kAwq };

struct QuantizationConfig {
  bool fp8_blocks = false;  // each FP8 matrix has a scale for each block
  Packing packing = Packing::kUnknown;
  int group_size = 0;  // of that packing; 0 for whole rows
  // Whether all 4-bit integer weights have these, so that their loss is noticed.
  bool activation_order = false;
  bool zero_points = false;
};

// Reads a `quantization_config`, and refuses by name a variant that moed would get wrong. `method`
// stands for an absent `quant_method`.
absl::StatusOr<QuantizationConfig> ReadQuantization(Settings settings, const char* method = "");

}  // namespace moed::internal
