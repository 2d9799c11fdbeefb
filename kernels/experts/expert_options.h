#pragma once

#include <array>
#include <cstdint>
#include <string_view>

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

struct ExpertOptions {
  static constexpr std::string_view kName = "ExpertOptions";

  ExpertActivation activation = ExpertActivation::kSilu;
  float limit = 0;       // 0 is none
  float alpha = 1.702F;  // for kSwigluOai
  // The outputs of gate_up go g, u, g, u, ... instead of all of g and then all of u.
  bool interleaved = false;
  // The matrices are [E, in, out]. For BF16, F16 and F32 only, and slower.
  bool transposed = false;
  // A slot's weight multiplies the expert's input instead of its output, as in Llama 4.
  bool weigh_input = false;
  // The id of the first expert whose matrices are given. Ids outside them add nothing.
  int first_expert = 0;

  constexpr bool gated() const { return activation != ExpertActivation::kReluSquared; }

  static void Visit(auto& self, auto&& visit) {
    visit("activation", self.activation);
    visit("limit", self.limit);
    visit("alpha", self.alpha);
    visit("interleaved", self.interleaved);
    visit("transposed", self.transposed);
    visit("weigh_input", self.weigh_input);
    visit("first_expert", self.first_expert);
  }
  bool operator==(const ExpertOptions&) const = default;
};

}  // namespace moed
