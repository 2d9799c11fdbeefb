#include "moed/bench/seeded.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace moed::bench {

std::vector<float> Bell(size_t count, float deviation, std::mt19937_64& random) {
  std::vector<float> values(count);
  for (float& value : values) {
    const uint64_t bits = random();
    uint64_t sum = 0;
    for (int shift = 0; shift < 64; shift += 16) sum += bits >> shift & 0xFFFF;
    value = (static_cast<float>(sum) / 65536 - 2) * std::sqrt(3.0F) * deviation;
  }
  return values;
}

std::vector<float> SkewLifts(int experts, std::mt19937_64& random) {
  std::vector<float> lifts(experts);
  for (int rank = 0; rank < experts; ++rank) lifts[rank] = 4 - 2 * std::log(rank + 1.0F);
  std::shuffle(lifts.begin(), lifts.end(), random);
  return lifts;
}

std::vector<std::byte> Encode(std::span<const float> values, DType dtype) {
  const size_t size = SizeOf(dtype);
  std::vector<std::byte> bytes(values.size() * size);
  for (size_t i = 0; i < values.size(); ++i) {
    auto bits = std::bit_cast<uint32_t>(values[i]);
    if (dtype == DType::kBF16) bits >>= 16;
    if (dtype == DType::kF16) {
      const auto rebased = std::bit_cast<uint32_t>(std::abs(values[i]) * 0x1p-112F);
      bits = (bits >> 16 & 0x8000) | rebased >> 13;
    }
    std::memcpy(&bytes[i * size], &bits, size);
  }
  return bytes;
}

void Repeat(Rig& rig, std::span<const std::byte> pattern, std::byte* to, size_t bytes) {
  size_t filled = std::min(pattern.size(), bytes);
  rig.Transfer(to, pattern.data(), filled);
  for (; filled < bytes; filled *= 2)
    rig.Transfer(to + filled, to, std::min(filled, bytes - filled));
}

}  // namespace moed::bench
