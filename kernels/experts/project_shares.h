// Divides a projection among a CPU's threads.
#pragma once

#include "absl/functional/function_ref.h"
#include "moed/kernels/experts/project_stages.h"

namespace moed::internal {

constexpr int kNoAmx = INT32_MAX;

// Calls `project` until each group of rows has had all the target's columns. `begin` is a multiple
// of 16. Groups of `least_amx_rows` and more are taken to run on AMX.
void ShareProjection(const ProjectStage& stage, int least_amx_rows, ThreadPool* threads,
                     absl::FunctionRef<void(const RowGroup& group, int begin, int end)> project);

}  // namespace moed::internal
