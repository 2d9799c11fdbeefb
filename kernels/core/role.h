// What a tensor is to its op. An op's Visit gives each tensor's role, so that no other layer has to
// guess it from the name.
#pragma once

#include <cstdint>

namespace moed {

// A set of flags.
enum class Role : uint8_t {
  // A kernel may take an address from it, so it must not change while the call runs.
  kIndices = 0,
  // No kernel reads it twice to take an address, so it may stay where another process can write.
  kValues = 1,
  // Values in whole rows, which kernels read or write once unless the call quantizes.
  kRows = 2 | kValues,
  // A model's weights. They stay on the device, and no request carries them.
  kResident = 4 | kValues,
  // An output that is made only when the caller names it.
  kOnRequest = 8,
  // An output that kernels add to, and do not overwrite.
  kAddedTo = 16,
  // The output whose one value the op's Trim takes.
  kRowCount = 32,
};

constexpr Role operator|(Role a, Role b) {
  return static_cast<Role>(static_cast<uint8_t>(a) | static_cast<uint8_t>(b));
}

constexpr bool Has(Role role, Role flags) { return (role | flags) == role; }

}  // namespace moed
