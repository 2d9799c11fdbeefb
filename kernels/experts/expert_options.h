#pragma once

#include <string_view>

#include "moed/kernels/core/expert_activation.h"

namespace moed {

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
