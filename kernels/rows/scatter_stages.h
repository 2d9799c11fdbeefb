#pragma once

#include "moed/kernels/core/stage.h"
#include "moed/kernels/rows/row_map.h"

namespace moed::internal {

// Copies each token, and its scales if it has any, to each of its rows.
struct ScatterStage {
  RowMap map;
  const void* x = nullptr;
  DType dtype = DType::kNone;
  int width = 0;
  const uint32_t* x_scales = nullptr;  // [T, map.scale_words]
  void* y = nullptr;
};
void RunOnCpu(const ScatterStage& stage, ThreadPool* threads);
void RunOnCuda(const ScatterStage& stage, CudaQueue& queue);

// Makes `row_tokens` from `slot_rows`: the largest token that names the row, or -1. Reports
// kBadRow, and kPlanMismatch for a row that two slots name.
struct InvertStage {
  RowMap map;
  int32_t* row_tokens = nullptr;

  MOED_HOST_DEVICE int slots() const { return map.tokens * map.slots_per_token; }
};
void RunOnCpu(const InvertStage& stage, ThreadPool* threads);
void RunOnCuda(const InvertStage& stage, CudaQueue& queue);

}  // namespace moed::internal
