#pragma once

#include <type_traits>

namespace moed::internal {

// The value, as one that the compiler keeps in a register instead of computing it again in a loop.
template <class Value>
__device__ __forceinline__ Value Kept(Value value) {
  // NOLINTNEXTLINE(bugprone-branch-clone): the check cannot tell one asm statement from another.
  if constexpr (std::is_same_v<Value, float>) {
    asm volatile("" : "+f"(value));
  } else if constexpr (sizeof(Value) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

}  // namespace moed::internal
