// What a tensor is to its op. An op's Visit gives each tensor's role, so that no other layer has to
// guess it from the name.
#pragma once

#include <cstdint>

namespace moed {

// A set of flags.
enum class Role : uint16_t {
  // A kernel may check it and then use it, so it must not change while the call runs. This holds
  // for every tensor without kValues.
  kChecked = 0,
  // No kernel reads it twice to take an address, so it may stay where another process can write.
  kValues = 1 << 0,
  // Values in whole rows, which kernels read or write once unless the call quantizes.
  kRows = 1 << 1 | kValues,
  // A model's weights. They stay on the device, and no request carries them.
  kResident = 1 << 2 | kValues,
  // Whole numbers, such as ids, rows and counts.
  kIndices = 1 << 3,
  // BOOL flags, such as one for each token and expert that is set where the token chose the expert.
  kMask = 1 << 4,
  // The weights of the tokens' choices.
  kWeights = 1 << 5,
  // An output that is made only when the caller names it.
  kOnRequest = 1 << 6,
  // An output that kernels add to, and do not overwrite.
  kAddedTo = 1 << 7,
  // The output that counts each expert's choices.
  kLoad = 1 << 8 | kAddedTo | kIndices,
  // The output whose one value the op's Trim takes.
  kRowCount = 1 << 9 | kIndices,
};

constexpr Role operator|(Role a, Role b) {
  return static_cast<Role>(static_cast<uint16_t>(a) | static_cast<uint16_t>(b));
}

constexpr bool Has(Role role, Role flags) { return (role | flags) == role; }

}  // namespace moed
