#pragma once

#include <string_view>

namespace moed {

// Asks Route for the losses that train a router. Neither has a coefficient.
struct LossOptions {
  static constexpr std::string_view kName = "Losses";

  // B. The batch is this many sequences of one length, and the balance loss is the mean of theirs.
  int sequences = 1;
  // Token t belongs to sequence t % B, as in Megatron-Core, and not to t / (T / B).
  bool interleaved = false;

  static void Visit(auto& self, auto&& visit) {
    visit("sequences", self.sequences);
    visit("interleaved", self.interleaved);
  }
  bool operator==(const LossOptions&) const = default;
};

}  // namespace moed
