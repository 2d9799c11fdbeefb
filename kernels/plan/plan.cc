#include "moed/kernels/plan/plan.h"

#include "moed/kernels/core/check.h"
#include "moed/kernels/plan/plan_internal.h"
#include "moed/kernels/plan/plan_stages.h"

namespace moed {
namespace internal {
namespace {

int LocalExperts(const LayoutOptions& layout) {
  return layout.local_experts.value_or(
      CeilDiv<int64_t>(layout.num_experts - layout.first_expert, layout.expert_stride));
}

absl::Status CheckLocalExperts(const LayoutOptions& layout, const Tensor& expert_map) {
  const int experts = layout.num_experts;
  MOED_RETURN_IF_ERROR(CheckRange("layout.num_experts", experts, 1, kMaxExperts));
  MOED_RETURN_IF_ERROR(CheckRange("layout.first_expert", layout.first_expert, 0, experts - 1));
  MOED_RETURN_IF_ERROR(CheckRange("layout.expert_stride", layout.expert_stride, 1, kMaxExperts));
  const int local = LocalExperts(layout);
  MOED_RETURN_IF_ERROR(CheckRange("layout.local_experts", local, 1, experts));
  const int last = layout.first_expert + (local - 1) * layout.expert_stride;
  if (last >= experts) {
    return Invalid("layout.local_experts", "is ", local, ", which reaches expert ", last,
                   ", but layout.num_experts is ", experts);
  }
  if (!expert_map) return absl::OkStatus();
  if (!layout.local_experts) return Invalid("expert_map", "needs layout.local_experts");
  if (layout.first_expert != 0 || layout.expert_stride != 1) {
    return Invalid("expert_map", "cannot go with layout.first_expert or layout.expert_stride");
  }
  return CheckRequired("expert_map", expert_map, kIndices, {SameAs("layout", experts, "experts")});
}

absl::Status CheckAlignedCount(std::string_view field, int count, int align) {
  MOED_RETURN_IF_ERROR(CheckRange(field, count, 0, kMaxRows));
  if (count % align == 0) return absl::OkStatus();
  return Invalid(field, "is ", count, "; expected a multiple of layout.align, ", align);
}

absl::Status CheckCapacity(const LayoutOptions& layout, const Plan::Inputs& inputs) {
  MOED_RETURN_IF_ERROR(CheckEnum("layout.drop", layout.drop, Drop::kLightest));
  if (!layout.expert_capacity) {
    if (!layout.pad_to_capacity) return absl::OkStatus();
    return Invalid("layout.pad_to_capacity", "needs layout.expert_capacity");
  }
  if (layout.drop == Drop::kLightest && !inputs.weights && !inputs.packed) {
    return Invalid("weights", "is missing, but layout.drop is DROP_LIGHTEST");
  }
  return CheckAlignedCount("layout.expert_capacity", *layout.expert_capacity,
                           layout.pad_to_capacity ? layout.align : 1);
}

absl::Status CheckRows(const LayoutOptions& layout, const Plan::Inputs& inputs) {
  if (layout.max_choices) {
    MOED_RETURN_IF_ERROR(CheckRange("layout.max_choices", *layout.max_choices, 0, kMaxRows));
  }
  if (layout.rows) return CheckAlignedCount("layout.rows", *layout.rows, layout.align);
  if (inputs.mask && !layout.max_choices && !layout.pad_to_capacity) {
    return Invalid("layout.rows", "is needed with a mask, unless layout.max_choices is given");
  }
  const int64_t rows = PlannedRows(layout, inputs);
  if (rows <= kMaxRows) return absl::OkStatus();
  return Invalid(layout.pad_to_capacity ? "layout.expert_capacity" : "layout.align", "makes up to ",
                 rows, " rows; the most is ", kMaxRows);
}

absl::Status CheckLayout(const LayoutOptions& layout, const Plan::Inputs& inputs) {
  MOED_RETURN_IF_ERROR(CheckLocalExperts(layout, inputs.expert_map));
  MOED_RETURN_IF_ERROR(
      CheckOptional("mask", inputs.mask, Only(DType::kBool),
                    {kTokenAxis, SameAs("layout", layout.num_experts, "experts")}));
  MOED_RETURN_IF_ERROR(CheckRange("layout.align", layout.align, 1, kMaxRows));
  MOED_RETURN_IF_ERROR(CheckRange("layout.ranks", layout.ranks, 0, layout.num_experts));
  MOED_RETURN_IF_ERROR(CheckCapacity(layout, inputs));
  return CheckRows(layout, inputs);
}

SlotFilter FilterOf(const LayoutOptions& layout, const Plan::Inputs& inputs, StatusWord* status) {
  return {.choices = ChoicesOf(inputs),
          .experts = layout.num_experts,
          .local_experts = LocalExperts(layout),
          .first_expert = layout.first_expert,
          .expert_stride = layout.expert_stride,
          .expert_map = Indices(inputs.expert_map),
          .merge_duplicates = layout.merge_duplicates && !inputs.mask,
          .weights = WeightsOf(inputs),
          .status = status};
}

void EnqueueDistinct(int tokens, SlotFilter& filter, Launcher& launcher) {
  const int slots = filter.choices.slots_per_token;
  if (!filter.merge_duplicates || slots < DistinctStage::kLeastSlots) return;
  const DistinctStage distinct{.choices = filter.choices,
                               .tokens = tokens,
                               .experts = filter.experts,
                               .ids = launcher.Scratch<int32_t>(int64_t{tokens} * slots)};
  launcher.Launch(distinct);
  filter.choices = {distinct.ids, Choices::Form::kI32, slots};
  filter.merge_duplicates = false;
}

// Plans once without a capacity, to find the weight below which each expert drops.
void EnqueueCutoffs(PlanStage& stage, Launcher& launcher) {
  const int local = stage.filter.local_experts;
  const PlanStage unlimited{.filter = stage.filter,
                            .slots = stage.slots,
                            .rows = stage.slots,
                            .part_counts = stage.part_counts,
                            .offsets = launcher.Scratch<int32_t>(local + 1),
                            .num_rows = launcher.Scratch<int32_t>(1),
                            .row_slots = launcher.Scratch<int32_t>(stage.slots)};
  launcher.Launch(unlimited);
  const CutoffStage cutoff{.local_experts = local,
                           .slots = stage.slots,
                           .capacity = stage.capacity,
                           .offsets = unlimited.offsets,
                           .row_slots = unlimited.row_slots,
                           .weights = stage.filter.weights,
                           .cutoffs = launcher.Scratch<uint64_t>(local)};
  launcher.Launch(cutoff);
  stage.filter.cutoffs = cutoff.cutoffs;
  stage.choices_before_cutoffs = unlimited.num_rows;
}

}  // namespace

ChoiceField ChoiceFieldOf(const Plan::Inputs& inputs) {
  if (inputs.packed) return {"packed", inputs.packed};
  if (inputs.mask) return {"mask", inputs.mask};
  return {"ids", inputs.ids};
}

absl::Status CheckChoices(const Plan::Inputs& inputs) {
  const auto [name, choices] = ChoiceFieldOf(inputs);
  if (!choices) return Invalid("ids", "is missing; expected one of ids, packed and mask");
  if (&choices != &inputs.ids && (inputs.ids || (inputs.packed && inputs.mask))) {
    return Invalid(name, "cannot go with ", inputs.ids ? "ids" : "mask",
                   "; expected one of ids, packed and mask");
  }
  const DTypes dtypes = inputs.ids ? kIndices : Only(inputs.mask ? DType::kBool : DType::kI32);
  MOED_RETURN_IF_ERROR(CheckRequired(name, choices, dtypes, {kTokenAxis, kSlotAxis}));
  MOED_RETURN_IF_ERROR(CheckSlotCount(name, choices.shape[0], choices.shape[1]));
  return CheckPerSlot("weights", inputs.weights, kFloats, name, choices.shape);
}

Choices ChoicesOf(const Plan::Inputs& inputs) {
  const Tensor& choices = ChoiceFieldOf(inputs).tensor;
  Choices::Form form = choices.dtype == DType::kI64 ? Choices::Form::kI64 : Choices::Form::kI32;
  if (inputs.packed) form = Choices::Form::kPacked;
  if (inputs.mask) form = Choices::Form::kMask;
  return {choices.as<const void>(), form, static_cast<int>(choices.shape[1])};
}

FloatArray WeightsOf(const Plan::Inputs& inputs) {
  return Floats(inputs.weights ? inputs.weights : inputs.packed);
}

int64_t PlannedRows(const LayoutOptions& layout, const Plan::Inputs& inputs) {
  if (layout.rows) return *layout.rows;
  const int64_t local = LocalExperts(layout);
  if (layout.pad_to_capacity) return local * layout.expert_capacity.value_or(0);
  int64_t choices = ChoiceFieldOf(inputs).tensor.shape.elements();
  if (inputs.mask && layout.max_choices) choices = std::min<int64_t>(choices, *layout.max_choices);
  return (choices + std::min(local, choices) * (layout.align - 1)) / layout.align * layout.align;
}

bool HasRemoteExperts(const LayoutOptions& layout) {
  return LocalExperts(layout) < layout.num_experts;
}

bool WantsAny(const Plan::Outputs& outputs) {
  bool any = false;
  Plan::Outputs::Visit(outputs, [&](auto, const Tensor& tensor, Role) { any = any || tensor; });
  return any;
}

}  // namespace internal

absl::StatusOr<Plan::Outputs> Plan::Describe(const Options& options, const Inputs& inputs) {
  const LayoutOptions& layout = options.layout;
  MOED_RETURN_IF_ERROR(internal::CheckChoices(inputs));
  MOED_RETURN_IF_ERROR(internal::CheckLayout(layout, inputs));
  const Shape& slots = internal::ChoiceFieldOf(inputs).tensor.shape;
  const int64_t local = internal::LocalExperts(layout);
  const int64_t rows = internal::PlannedRows(layout, inputs);

  Outputs outputs;
  outputs.counts = outputs.ends = Tensor(DType::kI32, {local});
  outputs.offsets = Tensor(DType::kI32, {local + 1});
  outputs.num_rows = outputs.num_dropped = outputs.num_tiles = Tensor(DType::kI32, {1});
  outputs.slot_rows = Tensor(DType::kI32, slots);
  outputs.row_tokens = outputs.row_experts = outputs.row_slots = Tensor(DType::kI32, {rows});
  outputs.expert_rows = Tensor(DType::kI32, {slots[0], local});
  outputs.tile_experts = outputs.tile_limits = Tensor(DType::kI32, {rows / layout.align});
  if (layout.ranks > 0) {
    outputs.rank_counts = Tensor(DType::kI32, {layout.ranks});
    outputs.token_ranks = Tensor(DType::kBool, {slots[0], layout.ranks});
  }
  return outputs;
}

void Plan::Trim(const Options& options, int64_t num_rows, Outputs& outputs) {
  if (options.layout.rows) return;
  for (Tensor* per_row : {&outputs.row_tokens, &outputs.row_experts, &outputs.row_slots}) {
    if (*per_row) per_row->shape[0] = num_rows;
  }
  for (Tensor* per_tile : {&outputs.tile_experts, &outputs.tile_limits}) {
    if (*per_tile) per_tile->shape[0] = num_rows / options.layout.align;
  }
}

void Plan::Enqueue(const Options& options, const Inputs& inputs, Outputs outputs,
                   internal::Launcher& launcher) {
  if (!internal::WantsAny(outputs)) return;
  const LayoutOptions& layout = options.layout;
  const Shape& slots = internal::ChoiceFieldOf(inputs).tensor.shape;
  internal::SlotFilter filter = internal::FilterOf(layout, inputs, launcher.status_word());
  internal::EnqueueDistinct(static_cast<int>(slots[0]), filter, launcher);
  if (outputs.expert_rows) launcher.Require(outputs.slot_rows, DType::kI32, slots);

  internal::PlanStage stage{.filter = filter,
                            .slots = static_cast<int>(slots.elements()),
                            .rows = static_cast<int>(internal::PlannedRows(layout, inputs)),
                            .align = layout.align,
                            .capacity = layout.expert_capacity.value_or(INT32_MAX),
                            .pad_to_capacity = layout.pad_to_capacity,
                            .truncate = layout.truncate,
                            .part_counts = launcher.Scratch<int32_t>(
                                int64_t{internal::kMaxPlanParts} * filter.local_experts),
                            .counts = outputs.counts.as<int32_t>(),
                            .offsets = outputs.offsets.as<int32_t>(),
                            .num_rows = outputs.num_rows.as<int32_t>(),
                            .num_dropped = outputs.num_dropped.as<int32_t>(),
                            .slot_rows = outputs.slot_rows.as<int32_t>(),
                            .row_tokens = outputs.row_tokens.as<int32_t>(),
                            .row_experts = outputs.row_experts.as<int32_t>(),
                            .ends = outputs.ends.as<int32_t>(),
                            .row_slots = outputs.row_slots.as<int32_t>(),
                            .tile_experts = outputs.tile_experts.as<int32_t>(),
                            .tile_limits = outputs.tile_limits.as<int32_t>(),
                            .num_tiles = outputs.num_tiles.as<int32_t>()};
  if (layout.drop == Drop::kLightest && stage.capacity > 0 && stage.capacity < stage.slots) {
    internal::EnqueueCutoffs(stage, launcher);
  }
  launcher.Launch(stage);

  if (outputs.expert_rows || outputs.rank_counts || outputs.token_ranks) {
    launcher.Launch(internal::TokenTablesStage{.filter = filter,
                                               .tokens = static_cast<int>(slots[0]),
                                               .ranks = layout.ranks,
                                               .slot_rows = stage.slot_rows,
                                               .expert_rows = outputs.expert_rows.as<int32_t>(),
                                               .rank_counts = outputs.rank_counts.as<int32_t>(),
                                               .token_ranks = outputs.token_ranks.as<uint8_t>()});
  }
}

}  // namespace moed
