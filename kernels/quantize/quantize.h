#pragma once

#include "moed/kernels/core/op.h"
#include "moed/kernels/quantize/quantization_options.h"

namespace moed {

// Stores F32(x) / scale in eight or four bits, rounded to nearest even and saturating.
struct Quantize {
  static constexpr std::string_view kName = "quantize";

  struct Options {
    QuantizationOptions quantization;
    bool skip_padding = false;  // leaves the rows past `counts` unwritten, not zero

    static void Visit(auto& self, auto&& visit) {
      visit("quantization", self.quantization);
      visit("skip_padding", self.skip_padding, Scope::kLibrary);
    }
    bool operator==(const Options&) const = default;
  };

  struct Inputs {
    Tensor x;       // [T, H]
    Tensor scales;  // [1] for kStatic; [E] for kPerExpert; either or none for kNvfp4
    Tensor ids;     // [T] or [T, K]; read only where each expert has a scale
    // Optional, [L]. Each of L experts has T / L rows, of which only the first counts[i] are read.
    Tensor counts;

    static void Visit(auto& self, auto&& visit) {
      visit("x", self.x, Role::kRows);
      visit("scales", self.scales, Role::kChecked);
      visit("ids", self.ids, Role::kIndices);
      visit("counts", self.counts, Role::kIndices);
    }
  };

  struct Outputs {
    Tensor y;       // [T, H], or [T * K, H]; E2M1 comes in H / 2 pairs
    Tensor scales;  // where they are computed; see ScaleLayout

    static void Visit(auto& self, auto&& visit) {
      visit("y", self.y, Role::kRows);
      visit("scales", self.scales, Role::kValues);
    }
  };

  static absl::StatusOr<Outputs> Describe(const Options& options, const Inputs& inputs);
  static void Enqueue(const Options& options, const Inputs& inputs, const Outputs& outputs,
                      internal::Launcher& launcher);
};

}  // namespace moed
