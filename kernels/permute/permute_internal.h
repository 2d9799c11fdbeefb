// The parts of Permute that Dispatch builds on.
#pragma once

#include "moed/kernels/permute/permute.h"
#include "moed/kernels/rows/rows.h"

namespace moed::internal {

absl::StatusOr<RowOutputs> DescribeRows(const RowOptions& options, const RowInputs& inputs,
                                        const Axis& tokens, int64_t rows, bool has_weights);
// Whether writing a row takes its expert's scale.
bool NeedsExperts(const RowOptions& options, const RowInputs& inputs);
// With `num_experts` of 0, any number of scales will do.
absl::Status CheckExpertScales(const RowOptions& options, const RowInputs& inputs, int num_experts);
// For a call that makes its own plan.
absl::Status CheckScaleLayout(const RowOptions& options, const LayoutOptions& layout);
void TrimRows(const RowOptions& options, const LayoutOptions& layout, int64_t num_rows,
              RowOutputs& outputs);

// Gives scratch to the parts of the plan that EnqueueRows reads, if any row output is wanted.
void RequirePlan(const RowOptions& options, const LayoutOptions& layout,
                 const Plan::Inputs& choices, const RowOutputs& outputs, Plan::Outputs& plan,
                 Launcher& launcher);
// Writes the rows by a plan that this call has made.
void EnqueueRows(const RowOptions& options, const LayoutOptions& layout, const RowInputs& inputs,
                 const Plan::Inputs& choices, const Plan::Outputs& plan, const RowOutputs& outputs,
                 Launcher& launcher);
// Writes the rows by `map`, to which it adds the weights and the scales.
void EnqueueRows(const RowOptions& options, const RowInputs& inputs, const Plan::Inputs& choices,
                 RowMap map, const RowOutputs& outputs, Launcher& launcher);

}  // namespace moed::internal
