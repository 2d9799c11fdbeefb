// Number formats, worked out from their definitions.
#pragma once

#include <cstdint>

#include "moed/kernels/core/dtype.h"

namespace moed::reference {

bool IsFloat(DType dtype);

// The value of an element whose bytes are the low ones of `bits`. A pair of E2M1 is its byte.
double Decode(DType dtype, uint64_t bits);

// Rounds to nearest even. FP8 and I8 saturate, I8 at +-127; other floats overflow to infinity.
// A NaN has every bit set but the sign, and is 0 in I8. Other integers must be in range.
uint64_t Encode(DType dtype, double value);

inline float RoundTo(DType dtype, double value) {
  return static_cast<float>(Decode(dtype, Encode(dtype, value)));
}

}  // namespace moed::reference
