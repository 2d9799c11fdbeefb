// Single values of any dtype, for tensors that travel as `floats` or `ints`.
#pragma once

#include "moed/kernels/core/dtype.h"

namespace moed::server {

// Rounds to nearest even for a floating dtype. False when the value overflows the dtype, or is not
// a whole number where that is needed.
bool StoreValue(double value, DType dtype, char* to);

// Exact, but for an I64 beyond 2^53.
double LoadValue(DType dtype, const char* from);

}  // namespace moed::server
