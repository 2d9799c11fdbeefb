#include "moed/kernels/permute/permute.h"

#include "moed/kernels/permute/permute_internal.h"
#include "moed/kernels/plan/plan_internal.h"

namespace moed {
namespace internal {
namespace {

int64_t EarlierPlanRows(const Permute::Options& options, const Permute::Inputs& inputs) {
  return inputs.row_tokens ? inputs.row_tokens.shape[0] : options.layout.rows.value_or(0);
}

absl::Status CheckEarlierPlan(const Permute::Options& options, const Permute::Inputs& inputs) {
  MOED_RETURN_IF_ERROR(CheckSlotRows(inputs.slot_rows, kTokenAxis));
  const std::optional<int>& rows = options.layout.rows;
  if (options.layout != LayoutOptions{.num_experts = options.layout.num_experts, .rows = rows}) {
    return Invalid("layout",
                   "would have no effect, since slot_rows gives the plan; with it, set only ",
                   "layout.rows and layout.num_experts");
  }
  if (inputs.expert_map) {
    return Invalid("expert_map", "would have no effect, since slot_rows gives the plan");
  }
  if (!rows && !inputs.row_tokens) {
    return Invalid("row_tokens", "is missing; with slot_rows, it or layout.rows must give R");
  }
  if (rows) MOED_RETURN_IF_ERROR(CheckRange("layout.rows", *rows, 0, kMaxRows));
  MOED_RETURN_IF_ERROR(CheckOptional("row_tokens", inputs.row_tokens, kIndices,
                                     {rows ? SameAs("layout", *rows, "rows") : kRowAxis}));
  MOED_RETURN_IF_ERROR(CheckOptional("num_rows", inputs.num_rows, kIndices, {kOneValue}));
  const Shape& slots = inputs.slot_rows.shape;
  const auto [name, choices] = ChoiceFieldOf(inputs);
  if (choices || NeedsExperts(options, inputs)) {
    MOED_RETURN_IF_ERROR(CheckChoices(inputs));
    MOED_RETURN_IF_ERROR(CheckPerSlot(name, choices, kAnyDType, "slot_rows", slots));
  }
  return CheckPerSlot("weights", inputs.weights, kFloats, "slot_rows", slots);
}

}  // namespace
}  // namespace internal

absl::StatusOr<Permute::Outputs> Permute::Describe(const Options& options, const Inputs& inputs) {
  Outputs outputs;
  internal::Axis tokens{};
  int64_t rows = 0;
  if (inputs.slot_rows) {
    MOED_RETURN_IF_ERROR(internal::CheckEarlierPlan(options, inputs));
    tokens = internal::SameAs("slot_rows", inputs.slot_rows.shape[0], "tokens");
    rows = internal::EarlierPlanRows(options, inputs);
  } else {
    if (inputs.row_tokens || inputs.num_rows) {
      return internal::Invalid("slot_rows", "is missing from the earlier plan that ",
                               inputs.row_tokens ? "row_tokens" : "num_rows", " belongs to");
    }
    MOED_ASSIGN_OR_RETURN(static_cast<Plan::Outputs&>(outputs),
                          Plan::Describe({options.layout}, inputs));
    tokens = internal::SameAs(internal::ChoiceFieldOf(inputs).name, outputs.slot_rows.shape[0],
                              "tokens");
    rows = outputs.row_tokens.shape[0];
  }
  MOED_ASSIGN_OR_RETURN(
      static_cast<RowOutputs&>(outputs),
      internal::DescribeRows(options, inputs, tokens, rows, inputs.weights || inputs.packed));
  MOED_RETURN_IF_ERROR(internal::CheckExpertScales(options, inputs, options.layout.num_experts));
  if (!inputs.slot_rows) MOED_RETURN_IF_ERROR(internal::CheckScaleLayout(options, options.layout));
  return outputs;
}

void Permute::Trim(const Options& options, int64_t num_rows, Outputs& outputs) {
  Plan::Trim({options.layout}, num_rows, outputs);
  internal::TrimRows(options, options.layout, num_rows, outputs);
}

void Permute::Enqueue(const Options& options, const Inputs& inputs, Outputs outputs,
                      internal::Launcher& launcher) {
  if (inputs.slot_rows) {
    internal::RowMap map =
        internal::MapOf(inputs.slot_rows, internal::EarlierPlanRows(options, inputs), launcher);
    internal::AddCallersRowTokens(inputs.row_tokens, map, launcher);
    if (options.unused_rows == UnusedRows::kUnwritten) {
      map.num_rows = internal::Indices(inputs.num_rows);
    }
    internal::EnqueueRows(options, inputs, inputs, map, outputs, launcher);
    return;
  }
  Plan::Outputs& plan = outputs;
  internal::RequirePlan(options, options.layout, inputs, outputs, plan, launcher);
  Plan::Enqueue({options.layout}, inputs, plan, launcher);
  internal::EnqueueRows(options, options.layout, inputs, inputs, plan, outputs, launcher);
}

}  // namespace moed
