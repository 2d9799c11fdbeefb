#include "moed/kernels/rows/rows.h"

#include "moed/kernels/rows/scatter_stages.h"

namespace moed::internal {

absl::Status CheckSlotRows(const Tensor& slot_rows, const Axis& tokens) {
  MOED_RETURN_IF_ERROR(CheckRequired("slot_rows", slot_rows, kIndices, {tokens, kSlotAxis}));
  return CheckSlotCount("slot_rows", slot_rows.shape[0], slot_rows.shape[1]);
}

RowMap MapOf(const Tensor& slot_rows, int64_t rows, const Launcher& launcher) {
  return {.tokens = static_cast<int>(slot_rows.shape[0]),
          .slots_per_token = static_cast<int>(slot_rows.shape[1]),
          .rows = static_cast<int>(rows),
          .slot_rows = Indices(slot_rows),
          .sparse = rows < slot_rows.shape[0],
          .status = launcher.status_word()};
}

void AddCallersRowTokens(const Tensor& row_tokens, RowMap& map, Launcher& launcher) {
  map.verify = static_cast<bool>(row_tokens);
  map.row_tokens = Indices(row_tokens);
  if (row_tokens) return;
  const InvertStage invert{.map = map, .row_tokens = launcher.Scratch<int32_t>(map.rows)};
  launcher.Launch(invert);
  map.row_tokens = {invert.row_tokens};
}

void EnqueueScatter(const RowMap& map, const Tensor& x, const Tensor& y, Launcher& launcher) {
  launcher.Launch(ScatterStage{.map = map,
                               .x = x.data,
                               .dtype = x.dtype,
                               .width = static_cast<int>(x.shape[1]),
                               .y = y.as<void>()});
}

}  // namespace moed::internal
