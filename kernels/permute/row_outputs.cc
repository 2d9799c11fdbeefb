#include "moed/kernels/permute/permute_internal.h"
#include "moed/kernels/plan/plan_internal.h"
#include "moed/kernels/quantize/quantize_internal.h"
#include "moed/kernels/rows/scatter_stages.h"

namespace moed::internal {
namespace {

constexpr DTypes kWordScales = Only(DType::kF32) | Only(DType::kI32);
constexpr DTypes kByteScales = Only(DType::kU8) | Only(DType::kF8E8M0) | Only(DType::kF8E4M3);

bool WantsAny(const RowOutputs& outputs) {
  return outputs.y || outputs.row_weights || outputs.row_scales;
}

bool Trims(const RowOptions& options, const LayoutOptions& layout) {
  return options.unused_rows == UnusedRows::kTrimmed && !layout.rows;
}

bool StopsAtNumRows(const RowOptions& options, const LayoutOptions& layout) {
  return options.unused_rows == UnusedRows::kUnwritten || Trims(options, layout);
}

bool TransposesScales(const RowOptions& options) {
  return options.quantization ? IsTransposed(options.quantization->scale_layout)
                              : options.transpose_scales;
}

int RowsPerExpert(const RowOptions& options) {
  return options.quantization ? options.quantization->rows_per_expert : 0;
}

absl::Status CheckRowInputs(const RowOptions& options, const RowInputs& inputs, const Axis& tokens,
                            bool has_weights) {
  MOED_RETURN_IF_ERROR(CheckEnum("unused_rows", options.unused_rows, UnusedRows::kTrimmed));
  MOED_RETURN_IF_ERROR(CheckRequired("x", inputs.x, options.weigh_input ? kFloats : kAnyDType,
                                     {tokens, kWidthAxis}));
  MOED_RETURN_IF_ERROR(
      CheckOptional("x_scales", inputs.x_scales, kWordScales | kByteScales, {tokens, kWidthAxis}));
  if (options.weigh_input && !has_weights) {
    return Invalid("weights", "is missing, but weigh_input is set");
  }
  if (options.quantization && inputs.x_scales) {
    return Invalid("x_scales", "says that x is already quantized, but quantization is set");
  }
  if (!options.quantization && inputs.scales) {
    return Invalid("scales", "needs quantization; the scales of a quantized x go in x_scales");
  }
  if (options.transpose_scales && !inputs.x_scales) {
    return Invalid("transpose_scales", "needs x_scales; see quantization.scale_layout");
  }
  if (options.transpose_scales && SizeOf(inputs.x_scales.dtype) == 1) {
    return Invalid("transpose_scales", "needs x_scales in F32, or packed four to an I32");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<RowOutputs> DescribeRows(const RowOptions& options, const RowInputs& inputs,
                                        const Axis& tokens, int64_t rows, bool has_weights) {
  MOED_RETURN_IF_ERROR(CheckRowInputs(options, inputs, tokens, has_weights));
  RowOutputs outputs{.y = Tensor(inputs.x.dtype, {rows, inputs.x.shape[1]})};
  if (has_weights) outputs.row_weights = Tensor(DType::kF32, {rows});
  if (options.quantization) {
    MOED_ASSIGN_OR_RETURN(const Quantize::Outputs quantized,
                          DescribeQuantized(*options.quantization, inputs.x, inputs.scales, rows));
    outputs.y = quantized.y;
    outputs.row_scales = quantized.scales;
  } else if (inputs.x_scales) {
    const int64_t words = inputs.x_scales.shape[1];
    outputs.row_scales =
        Tensor(inputs.x_scales.dtype,
               options.transpose_scales ? Shape{words, RoundUp(rows, 4)} : Shape{rows, words});
  }
  return outputs;
}

bool NeedsExperts(const RowOptions& options, const RowInputs& inputs) {
  return options.quantization && ScalesByExpert(*options.quantization, inputs.scales);
}

absl::Status CheckExpertScales(const RowOptions& options, const RowInputs& inputs,
                               int num_experts) {
  if (num_experts == 0 || !NeedsExperts(options, inputs)) {
    return absl::OkStatus();
  }
  return CheckRequired("scales", inputs.scales, kFloats,
                       {SameAs("layout", num_experts, "experts")});
}

absl::Status CheckScaleLayout(const RowOptions& options, const LayoutOptions& layout) {
  if (!options.quantization) return absl::OkStatus();
  MOED_RETURN_IF_ERROR(layout.pad_to_capacity
                           ? CheckTiles(*options.quantization, "layout.expert_capacity",
                                        layout.expert_capacity.value_or(0))
                           : CheckTiles(*options.quantization, "layout.align", layout.align));
  const int run = RowsPerExpert(options);
  if (run == 0 || (layout.pad_to_capacity && layout.expert_capacity == run))
    return absl::OkStatus();
  return Invalid("quantization.rows_per_expert", "is ", run,
                 ", which needs layout.pad_to_capacity with that expert_capacity");
}

void TrimRows(const RowOptions& options, const LayoutOptions& layout, int64_t num_rows,
              RowOutputs& outputs) {
  if (layout.rows) return;
  if (outputs.y) outputs.y.shape[0] = num_rows;
  if (outputs.row_weights) outputs.row_weights.shape[0] = num_rows;
  if (!outputs.row_scales || RowsPerExpert(options) != 0) return;
  if (!TransposesScales(options)) {
    outputs.row_scales.shape[0] = num_rows;
  } else if (Trims(options, layout)) {
    outputs.row_scales.shape[1] = RoundUp(num_rows, 4);
  }
}

void RequirePlan(const RowOptions& options, const LayoutOptions& layout,
                 const Plan::Inputs& choices, const RowOutputs& outputs, Plan::Outputs& plan,
                 Launcher& launcher) {
  if (!WantsAny(outputs)) return;
  launcher.Require(plan.slot_rows, DType::kI32, ChoiceFieldOf(choices).tensor.shape);
  launcher.Require(plan.row_tokens, DType::kI32, {PlannedRows(layout, choices)});
  if (StopsAtNumRows(options, layout)) launcher.Require(plan.num_rows, DType::kI32, {1});
}

void EnqueueRows(const RowOptions& options, const LayoutOptions& layout, const RowInputs& inputs,
                 const Plan::Inputs& choices, const Plan::Outputs& plan, const RowOutputs& outputs,
                 Launcher& launcher) {
  if (!WantsAny(outputs)) return;
  RowMap map = MapOf(plan.slot_rows, plan.row_tokens.shape[0], launcher);
  if (!layout.skip_padding) map.row_tokens = Indices(plan.row_tokens);
  map.sparse = map.sparse || HasRemoteExperts(layout);
  if (StopsAtNumRows(options, layout)) map.num_rows = Indices(plan.num_rows);
  map.trimmed = Trims(options, layout);
  EnqueueRows(options, inputs, choices, map, outputs, launcher);
}

void EnqueueRows(const RowOptions& options, const RowInputs& inputs, const Plan::Inputs& choices,
                 RowMap map, const RowOutputs& outputs, Launcher& launcher) {
  map.weights = WeightsOf(choices);
  map.weigh_input = options.weigh_input;
  map.row_weights = outputs.row_weights.as<float>();
  if (options.quantization) {
    EnqueueQuantized(*options.quantization, inputs.x, inputs.scales, ChoicesOf(choices), map,
                     {.y = outputs.y, .scales = outputs.row_scales}, launcher);
    return;
  }
  ScatterStage scatter{.map = map,
                       .x = inputs.x.data,
                       .dtype = inputs.x.dtype,
                       .width = static_cast<int>(inputs.x.shape[1]),
                       .y = outputs.y.as<void>()};
  if (SizeOf(outputs.row_scales.dtype) == 1) {
    // Scales of one byte need not fill whole words, so they move as rows of their own.
    map.weigh_input = false;
    map.row_weights = nullptr;
    EnqueueScatter(map, inputs.x_scales, outputs.row_scales, launcher);
  } else if (outputs.row_scales) {
    scatter.map.scales = outputs.row_scales.as<uint32_t>();
    scatter.map.scale_words = static_cast<int>(inputs.x_scales.shape[1]);
    scatter.map.transposed = options.transpose_scales;
    scatter.x_scales = inputs.x_scales.as<const uint32_t>();
  }
  launcher.Launch(scatter);
}

}  // namespace moed::internal
