#pragma once

#include <array>
#include <cstdint>

namespace moed {

// What an expert makes of g and u, the results of its gate and up matrices. With a `limit` c, u is
// first clamped to [-c, c], and g is capped at c where the comment has g'.
enum class ExpertActivation : uint8_t {
  kSilu,         // g' * sigmoid(g') * u
  kSwigluOai,    // g' * sigmoid(alpha * g') * (u + 1), as in gpt-oss
  kCappedSilu,   // min(g * sigmoid(g), c) * u, as in Step 3.5
  kGelu,         // GELU(g') * u, by the error function
  kGeluTanh,     // GELU(g') * u, by the tanh approximation
  kReluSquared,  // max(u, 0)^2, for experts that have no gate matrix
};
constexpr auto NamesOf(ExpertActivation /*kind*/) {
  return std::array{"silu", "swiglu_oai", "capped_silu", "gelu", "gelu_tanh", "relu_squared"};
}

}  // namespace moed
