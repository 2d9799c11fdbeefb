// A projection's products on Intel's matrix unit. The weights are the first operand, so BF16 rows
// serve as they are stored, and only the tokens are rearranged.
#pragma once

#include "absl/functional/function_ref.h"
#include "moed/kernels/experts/column_sums.h"
#include "moed/kernels/experts/project_stages.h"

namespace moed::internal::amx {

// Whether the CPU has AMX, and Linux lets this process use it.
bool Usable();

inline bool HasFormat(const Matrices& matrices) {
  const WeightFormat format = matrices.format();
  return format == WeightFormat::kFp8 || format == WeightFormat::kMxfp4 ||
         (matrices.dtype == DType::kBF16 && !matrices.transposed);
}

// The columns of the stage's target that are multiplied together: 32 outputs' worth.
inline int BlockColumns(const ProjectStage& stage) { return stage.gated() ? 16 : 32; }

// Multiplies a group's rows for the columns from `begin`, a multiple of BlockColumns, to `end`.
// It gives the sums to `store`, some columns at a time.
void ProjectColumns(const ProjectStage& stage, const RowGroup& group, int begin, int end,
                    absl::FunctionRef<void(const ColumnSums&)> store);

}  // namespace moed::internal::amx
