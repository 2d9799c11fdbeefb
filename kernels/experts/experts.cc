#include "moed/kernels/experts/experts.h"

#include "moed/kernels/core/check.h"
#include "moed/kernels/experts/experts_internal.h"
#include "moed/kernels/plan/plan_internal.h"
#include "moed/kernels/unpermute/unpermute.h"

namespace moed {
namespace internal {
namespace {

Matrices MatricesOf(const ExpertMatrices& stack, bool transposed, int inputs,
                    const Launcher& launcher) {
  return {.values = stack.values.data,
          .dtype = stack.values.dtype,
          .scales = stack.scales.as<const void>(),
          .bias = Floats(stack.bias),
          .experts = static_cast<int>(stack.values.shape[0]),
          .outputs = static_cast<int>(stack.values.shape[transposed ? 2 : 1]),
          .inputs = inputs,
          .transposed = transposed,
          .scale_dtype = stack.scales.dtype,
          .group = stack.scales ? static_cast<int>(inputs / stack.scales.shape[2]) : 0,
          .row_scales = stack.row_scales.as<const float>(),
          .zero_points = stack.zero_points.as<const uint8_t>(),
          .ordered = static_cast<bool>(stack.order),
          .order = stack.order.as<const int32_t>(),
          .status = launcher.status_word()};
}

// What a BF16 model computes is rounded to BF16 between the steps, and all else stays in F32: the
// product of g and u overflows F16.
Tensor EnqueueIntoScratch(ProjectStage stage, Launcher& launcher) {
  const Operand& source = stage.source;
  if (stage.large && stage.matrices.dtype == DType::kF8E4M3 && source.dtype == DType::kBF16) {
    stage.source_copy = launcher.Scratch<uint8_t>(int64_t{source.rows} * source.width);
    stage.source_scales = launcher.Scratch<float>(source.rows);
  } else if (stage.matrices.HasNibbles() && (stage.large || stage.matrices.ordered)) {
    stage.source_copy = launcher.Scratch<uint8_t>(stage.CopiedVersions() * stage.CopiedRows() *
                                                  source.CopyRowBytes());
  }
  stage.target_dtype = stage.source.dtype == DType::kBF16 ? DType::kBF16 : DType::kF32;
  Tensor target;
  launcher.Require(target, stage.target_dtype, {stage.rows, stage.width()});
  stage.target = target.data;
  launcher.Launch(stage);
  return target;
}

// Both projections. `up` has the source and says which rows each expert takes.
Tensor EnqueueProjections(ProjectStage up, const ExpertOptions& options,
                          const ExpertWeights& weights, Launcher& launcher) {
  up.matrices = MatricesOf(weights.gate_up, options.transposed, up.source.width, launcher);
  if (options.gated() && !options.interleaved) up.matrices.halves = 2;
  up.finish = Finish::kActivation;
  up.options = options;
  up.large = up.source.rows > Experts::kMaxInvariantTokens;
  // Smaller calls have tiles of nearly equal cost, and would only lose the time to clear the words.
  if (up.rows > 32) up.tiles_taken = launcher.Scratch<uint32_t>(2);
  const Tensor inner = EnqueueIntoScratch(up, launcher);
  return EnqueueIntoScratch(
      {.matrices = MatricesOf(weights.down, options.transposed, up.width(), launcher),
       .source = EnqueueOperand(inner, launcher),
       .rows = up.rows,
       .offsets = up.offsets,
       .lone = {up.lone.ids, up.lone.first_expert},
       .large = up.large,
       .tiles_taken = up.tiles_taken == nullptr ? nullptr : up.tiles_taken + 1,
       .second = true},
      launcher);
}

// Tells `up` which rows each expert takes, and fills in the row of each slot.
void EnqueuePlan(const ExpertOptions& options, const Experts::Inputs& inputs,
                 const Tensor& slot_rows, ProjectStage& up, Launcher& launcher) {
  if (up.source.rows == 1 && up.rows <= LoneToken::kMostSlots) {
    up.lone = {ChoicesOf({.ids = inputs.ids}), options.first_expert, slot_rows.as<int32_t>()};
    return;
  }
  const int experts = static_cast<int>(inputs.experts.gate_up.values.shape[0]);
  Plan::Outputs plan{.slot_rows = slot_rows};
  launcher.Require(plan.offsets, DType::kI32, {experts + 1});
  launcher.Require(plan.row_tokens, DType::kI32, {up.rows});
  if (options.weigh_input) launcher.Require(plan.row_slots, DType::kI32, {up.rows});
  const LayoutOptions layout{.num_experts = options.first_expert + experts,
                             .first_expert = options.first_expert};
  Plan::Enqueue({layout}, {.ids = inputs.ids}, plan, launcher);
  up.offsets = plan.offsets.as<int32_t>();
  up.row_tokens = plan.row_tokens.as<int32_t>();
  up.row_slots = plan.row_slots.as<int32_t>();
}

}  // namespace

Operand EnqueueOperand(const Tensor& rows, Launcher& launcher) {
  Operand operand{.values = rows.data,
                  .dtype = rows.dtype,
                  .rows = static_cast<int>(rows.shape[0]),
                  .width = static_cast<int>(rows.shape[1])};
  if (rows.dtype == DType::kBF16) return operand;
  operand.planes =
      launcher.Scratch<uint16_t>(rows.shape[0] * Operand::kPlanes * operand.PlanePitch());
  launcher.Launch(SplitStage{operand});
  return operand;
}

Tensor EnqueueDenseExpert(const ExpertOptions& options, const ExpertWeights& weights,
                          const Operand& x, Launcher& launcher) {
  return EnqueueProjections({.source = x, .rows = x.rows}, options, weights, launcher);
}

void EnqueueRoutedExperts(const ExpertOptions& options, const Experts::Inputs& inputs,
                          const Operand& x, const Residual& residual, const Tensor& answer,
                          Launcher& launcher) {
  ProjectStage up{.source = x,
                  .rows = static_cast<int>(inputs.ids.shape.elements()),
                  .slot_weights = options.weigh_input ? Floats(inputs.weights) : FloatArray()};
  Tensor slot_rows;
  launcher.Require(slot_rows, DType::kI32, inputs.ids.shape);
  EnqueuePlan(options, inputs, slot_rows, up, launcher);
  const Unpermute::Inputs terms{.y = EnqueueProjections(up, options, inputs.experts, launcher),
                                .slot_rows = slot_rows,
                                .weights = options.weigh_input ? Tensor() : inputs.weights,
                                .residual = residual.rows,
                                .residual_weights = residual.weights};
  Unpermute::Enqueue({}, terms, {answer}, launcher);
}

}  // namespace internal

absl::StatusOr<Experts::Outputs> Experts::Describe(const Options& options, const Inputs& inputs) {
  MOED_RETURN_IF_ERROR(internal::CheckTokens(inputs.x));
  MOED_RETURN_IF_ERROR(internal::CheckChosen(inputs.x, inputs.ids, inputs.weights));
  MOED_RETURN_IF_ERROR(
      internal::CheckExperts("", options.experts, inputs.experts, inputs.x.shape[1]));
  Outputs outputs;
  MOED_ASSIGN_OR_RETURN(outputs.x, internal::DescribeAnswer(inputs.x, options.x_dtype));
  return outputs;
}

void Experts::Enqueue(const Options& options, const Inputs& inputs, const Outputs& outputs,
                      internal::Launcher& launcher) {
  if (!outputs.x || inputs.x.shape[0] == 0) return;
  const internal::Operand x = internal::EnqueueOperand(inputs.x, launcher);
  internal::EnqueueRoutedExperts(options.experts, inputs, x, {}, outputs.x, launcher);
}

}  // namespace moed
