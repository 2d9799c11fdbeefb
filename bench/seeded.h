#pragma once

#include <random>
#include <span>
#include <vector>

#include "moed/bench/rig.h"
#include "moed/kernels/core/dtype.h"

namespace moed::bench {

constexpr uint32_t kSeed = 1;

// Near enough to normal, and much quicker to draw.
std::vector<float> Bell(size_t count, float deviation, std::mt19937_64& random);

// What to add to each expert's logit so that a few experts get almost every token. Popularity falls
// as a power of a random rank.
std::vector<float> SkewLifts(int experts, std::mt19937_64& random);

// The bytes of `values` in a float dtype, rounded toward zero.
std::vector<std::byte> Encode(std::span<const float> values, DType dtype);

// Fills device memory with `pattern` over and over.
void Repeat(Rig& rig, std::span<const std::byte> pattern, std::byte* to, size_t bytes);

}  // namespace moed::bench
