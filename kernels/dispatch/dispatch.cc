#include "moed/kernels/dispatch/dispatch.h"

#include "moed/kernels/permute/permute_internal.h"
#include "moed/kernels/route/route_internal.h"

namespace moed {
namespace {

Route::Options WithLayout(Route::Options options) {
  if (!options.layout) options.layout.emplace();
  return options;
}

}  // namespace

absl::StatusOr<Dispatch::Outputs> Dispatch::Describe(const Options& options, const Inputs& inputs) {
  Outputs outputs;
  MOED_ASSIGN_OR_RETURN(static_cast<Route::Outputs&>(outputs),
                        Route::Describe(WithLayout(options), inputs));
  const internal::Axis tokens = internal::SameAs("logits", inputs.logits.shape[0], "tokens");
  MOED_ASSIGN_OR_RETURN(
      static_cast<RowOutputs&>(outputs),
      internal::DescribeRows(options, inputs, tokens, outputs.row_tokens.shape[0], true));
  const LayoutOptions layout = internal::LayoutOf(options, inputs);
  MOED_RETURN_IF_ERROR(internal::CheckExpertScales(options, inputs, layout.num_experts));
  MOED_RETURN_IF_ERROR(internal::CheckScaleLayout(options, layout));
  return outputs;
}

void Dispatch::Trim(const Options& options, int64_t num_rows, Outputs& outputs) {
  Route::Trim(options, num_rows, outputs);
  internal::TrimRows(options, options.layout.value_or(LayoutOptions{}), num_rows, outputs);
}

void Dispatch::Enqueue(const Options& options, const Inputs& inputs, Outputs outputs,
                       internal::Launcher& launcher) {
  const LayoutOptions layout = internal::LayoutOf(options, inputs);
  Route::Outputs& routed = outputs;
  const Plan::Inputs choices = internal::RequireChoices(
      options, inputs, options.weigh_input || outputs.row_weights, routed, launcher);
  internal::RequirePlan(options, layout, choices, outputs, routed, launcher);
  Route::Enqueue(options, inputs, routed, launcher);
  internal::EnqueueRows(options, layout, inputs, choices, routed, outputs, launcher);
}

}  // namespace moed
