// INT4's activation order on a CPU, which rearranges the tokens and leaves the weights in place.
#pragma once

#include <algorithm>

#include "moed/kernels/experts/project_stages.h"

namespace moed::internal {

// Whether up takes its inputs in another order than the gate.
inline bool HalvesDiffer(const Matrices& matrices, int expert) {
  if (matrices.order == nullptr || matrices.halves == 1) return false;
  const int32_t* up = matrices.order + matrices.OrderOffset(expert, 1);
  return !std::equal(up - matrices.inputs, up, up);
}

// An index that names no input is reported, and gives `nan`.
template <class Value>
void PutInOrder(const Matrices& matrices, int expert, int half, const Value* from, Value nan,
                Value* to) {
  const int64_t first = matrices.OrderOffset(expert, half);
  const int32_t* order = matrices.order + first;
  const auto inputs = static_cast<uint32_t>(matrices.inputs);
  for (uint32_t i = 0; i < inputs; ++i) {
    const auto input = static_cast<uint32_t>(order[i]);
    if (input >= inputs) Report(matrices.status, Fault::kBadOrder, first + i);
    to[i] = input < inputs ? from[input] : nan;
  }
}

}  // namespace moed::internal
