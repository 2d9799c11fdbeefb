#pragma once

#include <optional>

#include "moed/kernels/core/op.h"
#include "moed/kernels/plan/plan.h"
#include "moed/kernels/quantize/quantization_options.h"

namespace moed {

// What becomes of the rows of y, row_weights and row_scales from num_rows on.
enum class UnusedRows : uint8_t {
  kZero,
  kUnwritten,
  // For a caller who will Trim: unwritten, and transposed scales get the pitch that they have
  // after trimming. It is kZero where nothing is trimmed: with layout.rows or an earlier plan.
  kTrimmed,
};
// kTrimmed has no name, because only C++ can call Trim.
constexpr auto NamesOf(UnusedRows /*kind*/) { return std::array{"zero", "unwritten"}; }

// How tokens are written to their rows.
struct RowOptions {
  bool weigh_input = false;  // F32(x) * weight, rounded to x's dtype, before any quantization
  std::optional<QuantizationOptions> quantization;
  bool transpose_scales = false;  // lays x_scales out as [S, R rounded up to 4]
  UnusedRows unused_rows = UnusedRows::kZero;

  static void Visit(auto& self, auto&& visit) {
    visit("quantization", self.quantization);
    visit("weigh_input", self.weigh_input);
    visit("transpose_scales", self.transpose_scales);
    visit("unused_rows", self.unused_rows, Scope::kLibrary);
  }
  bool operator==(const RowOptions&) const = default;
};

struct RowInputs {
  Tensor x;         // [T, H], any dtype
  Tensor x_scales;  // [T, S] F32, I32, U8, E8M0 or E4M3, for an x that is already quantized
  Tensor scales;    // as in Quantize

  static void Visit(auto& self, auto&& visit) {
    visit("x", self.x, Role::kRows);
    visit("x_scales", self.x_scales, Role::kValues);
    visit("scales", self.scales, Role::kChecked);
  }
};

struct RowOutputs {
  Tensor y;            // [R, H]
  Tensor row_weights;  // [R] F32, when there are weights
  Tensor row_scales;   // with x_scales or computed scales

  static void Visit(auto& self, auto&& visit) {
    visit("y", self.y, Role::kRows);
    visit("row_weights", self.row_weights, Role::kWeights | Role::kValues);
    visit("row_scales", self.row_scales, Role::kValues);
  }
};

// Lays the tokens out for the expert GEMMs, by a plan that it makes or by an earlier one.
struct Permute {
  static constexpr std::string_view kName = "permute";

  struct Options : RowOptions {
    LayoutOptions layout;

    static void Visit(auto& self, auto&& visit) {
      visit("layout", self.layout);
      RowOptions::Visit(self, visit);
    }
    bool operator==(const Options&) const = default;
  };

  // `slot_rows` selects an earlier plan. R is then the length of `row_tokens`, or else layout.rows;
  // the rest of the layout is unused, and Plan's outputs are not made. The choices are then needed
  // only for the experts' `scales`, and `num_rows` only for UnusedRows::kUnwritten.
  struct Inputs : RowInputs, Plan::Inputs {
    Tensor slot_rows;   // [T, K]
    Tensor row_tokens;  // [R]
    Tensor num_rows;    // [1]

    static void Visit(auto& self, auto&& visit) {
      RowInputs::Visit(self, visit);
      Plan::Inputs::Visit(self, visit);
      visit("slot_rows", self.slot_rows, Role::kIndices);
      visit("row_tokens", self.row_tokens, Role::kIndices);
      visit("num_rows", self.num_rows, Role::kIndices);
    }
  };

  struct Outputs : RowOutputs, Plan::Outputs {
    static void Visit(auto& self, auto&& visit) {
      RowOutputs::Visit(self, visit);
      Plan::Outputs::Visit(self, visit);
    }
  };

  static absl::StatusOr<Outputs> Describe(const Options& options, const Inputs& inputs);
  // As Plan::Trim, after a run with UnusedRows::kTrimmed that gave `num_rows`.
  static void Trim(const Options& options, int64_t num_rows, Outputs& outputs);
  static void Enqueue(const Options& options, const Inputs& inputs, Outputs outputs,
                      internal::Launcher& launcher);
};

}  // namespace moed
