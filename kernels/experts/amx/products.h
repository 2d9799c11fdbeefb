// A projection's products on Intel's matrix unit. The weights are the first operand, so BF16 rows
// serve as they are stored, and only the tokens are rearranged.
#pragma once

#include "absl/functional/function_ref.h"
#include "moed/kernels/experts/column_sums.h"
#include "moed/kernels/experts/project_stages.h"

namespace moed::internal::amx {

// Whether the CPU has AMX, and Linux lets this process use it.
bool Usable();

// INT4's weights are rounded to BF16, which is too coarse for tokens that have more bits.
inline bool Serves(const ProjectStage& stage) {
  const Matrices& matrices = stage.matrices;
  if (matrices.format() == WeightFormat::kInt4) return stage.source.dtype == DType::kBF16;
  return matrices.format() != WeightFormat::kFloats ||
         (matrices.dtype == DType::kBF16 && !matrices.transposed);
}

// Multiplies a group's rows for the columns from `begin`, a multiple of 16, to `end`.
// It gives the sums to `store`, some columns at a time.
void ProjectColumns(const ProjectStage& stage, const RowGroup& group, int begin, int end,
                    absl::FunctionRef<void(const ColumnSums&)> store);

}  // namespace moed::internal::amx
