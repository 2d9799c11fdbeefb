#include "moed/kernels/sort_chunks/sort_chunks.h"

#include "moed/kernels/rows/rows.h"
#include "moed/kernels/sort_chunks/sort_chunks_stages.h"

namespace moed {

absl::StatusOr<SortChunks::Outputs> SortChunks::Describe(const Options& /*options*/,
                                                         const Inputs& inputs) {
  using internal::kIndices;
  using internal::SameAs;
  const Tensor& x = inputs.x;
  MOED_RETURN_IF_ERROR(internal::CheckRequired("x", x, internal::kAnyDType,
                                               {internal::kTokenAxis, internal::kWidthAxis}));
  MOED_RETURN_IF_ERROR(
      internal::CheckRequired("sizes", inputs.sizes, kIndices, {{"chunks", 0, kMaxChunks}}));
  MOED_RETURN_IF_ERROR(internal::CheckRequired("order", inputs.order, kIndices,
                                               {SameAs("sizes", inputs.sizes.shape[0], "chunks")}));
  MOED_RETURN_IF_ERROR(internal::CheckOptional("weights", inputs.weights, internal::kFloats,
                                               {SameAs("x", x.shape[0], "tokens")}));
  Outputs outputs{.y = Tensor(x.dtype, x.shape), .slot_rows = Tensor(DType::kI32, {x.shape[0], 1})};
  if (inputs.weights) outputs.row_weights = Tensor(DType::kF32, {x.shape[0]});
  return outputs;
}

void SortChunks::Enqueue(const Options& /*options*/, const Inputs& inputs, Outputs outputs,
                         internal::Launcher& launcher) {
  const int64_t tokens = inputs.x.shape[0];
  const int64_t chunks = inputs.sizes.shape[0];
  launcher.Require(outputs.slot_rows, DType::kI32, {tokens, 1});
  launcher.Launch(internal::ChunkStage{.tokens = static_cast<int>(tokens),
                                       .chunks = static_cast<int>(chunks),
                                       .sizes = internal::Indices(inputs.sizes),
                                       .order = internal::Indices(inputs.order),
                                       .scratch = launcher.Scratch<int32_t>(3 * chunks + 2),
                                       .slot_rows = outputs.slot_rows.as<int32_t>(),
                                       .status = launcher.status_word()});
  if (!outputs.y && !outputs.row_weights) return;
  internal::RowMap map = internal::MapOf(outputs.slot_rows, tokens, launcher);
  map.weights = internal::Floats(inputs.weights);
  map.row_weights = outputs.row_weights.as<float>();
  internal::EnqueueScatter(map, inputs.x, outputs.y, launcher);
}

}  // namespace moed
