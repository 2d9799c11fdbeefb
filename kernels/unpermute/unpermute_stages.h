#pragma once

#include "moed/kernels/core/stage.h"
#include "moed/kernels/rows/row_map.h"

namespace moed::internal {

// The rows that a stage gathers. Of the map it uses the sizes, Row() and the weights.
struct GatheredRows {
  RowMap map;
  const void* y = nullptr;
  DType dtype = DType::kNone;
  int width = 0;
};

// Unpermute. A NaN is stored with every bit set but the sign, as the GPU makes it.
struct CombineStage : GatheredRows {
  FloatArray residual;
  FloatArray residual_weights;
  void* x = nullptr;
  DType x_dtype = DType::kNone;  // the rows' or F32; or F16, for rows in F32
};
void RunOnCpu(const CombineStage& stage, ThreadPool* threads);
void RunOnCuda(const CombineStage& stage, CudaQueue& queue);

// For each slot, its token of `x` dotted with its row of `y` in F32, plus its row's addend; 0
// without a row. Either part may be absent.
struct DotStage : GatheredRows {
  const void* x = nullptr;  // in y's dtype
  FloatArray row_addends;
  float* dots = nullptr;
};
void RunOnCpu(const DotStage& stage, ThreadPool* threads);
void RunOnCuda(const DotStage& stage, CudaQueue& queue);

}  // namespace moed::internal
